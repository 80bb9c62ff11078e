"""Lets a process end without Python taking its graphs apart, object by object.

That takes a tenth of a warm compile, and in an idle scons about as long as judging the records.
"""

import gc
import io
import itertools
import sys

_NEED_NO_FINALISING = {"tinygrad", "SCons", *sys.stdlib_module_names}  # but for files
_SCONSCRIPTS = "SCons.Script"  # the `__name__` under which the host's SConscripts and site_init.py run


def skip_last_collection() -> None:
    """For `atexit`. Does nothing if the host's code may count on that collection, as to close its output."""
    objects = gc.get_objects()
    kinds = list(map(type, objects))
    finalised = {kind for kind in set(kinds) if hasattr(kind, "__del__")}
    if any(map(_is_the_hosts, finalised)):
        return
    streams = {kind for kind in finalised if issubclass(kind, io.IOBase)}
    places = itertools.compress(itertools.count(), map(streams.__contains__, kinds))  # touching every object is slow
    if not any(_is_open_output(objects[place]) for place in places):
        gc.freeze()


def _is_the_hosts(kind: type) -> bool:
    module = str(kind.__module__)
    return module == _SCONSCRIPTS or module.partition(".")[0] not in _NEED_NO_FINALISING


def _is_open_output(stream: io.IOBase) -> bool:
    if isinstance(stream, io.BytesIO | io.StringIO) or any(stream is layer for layer in _standard_layers()):
        return False
    try:
        return not stream.closed and stream.writable()
    except ValueError:  # one that was detached, or never finished
        return True


def _standard_layers() -> list[object]:
    """Python flushes these itself."""
    texts = [sys.__stdout__, sys.__stderr__]
    buffers = [getattr(text, "buffer", None) for text in texts]
    return [*texts, *buffers, *(getattr(buffer, "raw", None) for buffer in buffers)]
