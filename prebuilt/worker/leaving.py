"""Lets a script end without Python taking tinygrad's graphs apart, which takes a tenth of a warm compile."""

import atexit
import gc
import io
import sys


def install() -> None:
    """Call it before any other exit handler is registered, so that it runs last."""
    atexit.register(_skip_collection)


def _skip_collection() -> None:
    """A script that never closes its output counts on the collector to do so."""
    if "tinygrad" in sys.modules and not _has_unclosed_output():
        gc.freeze()


def _has_unclosed_output() -> bool:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)} - {io.BytesIO, io.StringIO}
    standard = [layer for stream in (sys.__stdout__, sys.__stderr__) for layer in _layers(stream)]
    streams = (each for each in objects if type(each) in kinds and not any(each is layer for layer in standard))
    try:
        return any(not stream.closed and stream.writable() for stream in streams)
    except ValueError:  # one that was detached, or never finished
        return True


def _layers(stream: object) -> list[object]:
    buffer = getattr(stream, "buffer", None)
    return [stream, buffer, getattr(buffer, "raw", None)]
