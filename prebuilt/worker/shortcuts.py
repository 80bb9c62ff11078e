"""Spares tinygrad work that has no bearing on its results. With every kernel cached, it is much of what is left."""

import enum
import functools
import gc
import itertools
import pathlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from prebuilt.worker import hooks
from prebuilt.worker.compat import is_finished_kernel

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # tinygrad's graphs are large, and have no cycles to find
_OUR_FOLDER = f"{pathlib.Path(__file__).parent}/"


def install() -> None:
    hooks.after_import("tinygrad.helpers", _hasten_enums)
    hooks.after_import("tinygrad.helpers", lambda _: gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS))
    hooks.after_import("tinygrad.engine.realize", _take_kernels_whole)
    hooks.after_import("tinygrad.engine.jit", _walk_live_tensors_once)
    hooks.after_import("tinygrad.device", _copy_host_memory_directly)
    hooks.after_import("tinygrad.schedule", _name_callers_quickly)
    hooks.after_import("tinygrad.runtime.support.c", _list_libraries_once)


def _hasten_enums(_: ModuleType) -> None:
    """Python 3.11 reads `Ops.ADD` by a slow route, for the sake of a fallback that 3.12 dropped.

    tinygrad does that so often that it is a sixth of its lowering.
    """
    if "__getattr__" in vars(enum.EnumType):
        delattr(enum.EnumType, "__getattr__")


def _take_kernels_whole(realize: Any) -> None:
    """From 0.13 a finished kernel is a graph of many nodes, which tinygrad walks to no purpose."""
    if not hasattr(realize, "compile_linear"):
        return
    substitute = realize.UOp.substitute

    def replaced(graph: Any, dvars: dict[Any, Any], *arguments: Any, **options: Any) -> Any:
        """Having put a kernel in its graph's place, tinygrad would search it for that graph."""
        if len(dvars) == 1 and graph in dvars and is_finished_kernel(dvars[graph]) and not arguments and not options:
            _settle_device(dvars[graph])
            return dvars[graph]
        return substitute(graph, dvars, *arguments, **options)

    realize.UOp.substitute, realize.UOp.key = replaced, _Key(vars(realize.UOp)["key"])


def _settle_device(kernel: Any) -> None:
    """A node's device is its first source's, if that has one. tinygrad would work out every node's beforehand."""
    device = vars(type(kernel)).get("device")
    if device is None or not hasattr(device, "nm"):  # the name under which a node keeps it
        return
    path = [kernel]
    while path[-1].src:
        path.append(path[-1].src[0])
    for uop in reversed(path):
        vars(uop)[device.nm] = device.fxn(uop)


class _Key:
    """tinygrad knows a kernel, or a batch of them, by a hash of all its nodes.

    Equal ones are one object, so a number does.
    """

    def __init__(self, hashed: Any) -> None:
        self._hashed, self._numbers = hashed, itertools.count()

    def __get__(self, uop: Any, owner: type) -> Any:
        if uop is None:
            return self
        is_code = is_finished_kernel(uop) or (uop.op.name == "CUSTOM_FUNCTION" and uop.arg == "graph")
        key = b"kernel %d" % next(self._numbers) if is_code else self._hashed.__get__(uop, owner)
        return vars(uop).setdefault("key", key)


def _walk_live_tensors_once(jit: Any) -> None:
    if hasattr(jit, "all_tensors"):
        jit.all_tensors = _AsOneTensor(jit.all_tensors, jit.UOp)


class _AsOneTensor:
    """A capture looks for the buffers of each live tensor in turn. A layer's graph holds all the layers before it."""

    def __init__(self, references: Any, uop_class: Any) -> None:
        self._references, self._uop_class = references, uop_class

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        graphs = [tensor.uop for reference in list(self._references) if (tensor := reference()) is not None]
        yield lambda: SimpleNamespace(uop=self._uop_class.sink(*graphs))


def _copy_host_memory_directly(device: Any) -> None:
    """From 0.14 each buffer that is pickled or loaded gets a graph and a schedule, for one memmove."""
    copy_from = getattr(device.Buffer, "copy_from", None)
    if not (copy_from and {"is_initialized", "run_linear"} <= set(copy_from.__code__.co_names)):
        return

    def copied(target: Any, source: Any) -> Any:
        is_plain = {target.device, source.device} == {"CPU", "PYTHON"} and target.nbytes == source.nbytes
        if not (is_plain and target.is_initialized() and source.is_initialized()):
            return copy_from(target, source)
        source.allocator._copyout(target.as_memoryview(force_zero_copy=True), source._buf)
        return target

    device.Buffer.copy_from = copied


def _name_callers_quickly(schedule: Any) -> None:
    """With DEBUG=1, as compile3.py sets, it prints who asked. `inspect.stack` would first look up every module."""
    if hasattr(schedule, "inspect"):
        schedule.inspect = SimpleNamespace(**vars(schedule.inspect) | {"stack": _callers})


def _callers() -> list[Any]:
    """Without our hooks, which would be named in the script's place."""
    import traceback  # most of a rule's processes never need it

    stack = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
    return [frame for frame in stack if not frame.filename.startswith(_OUR_FOLDER)]


def _list_libraries_once(c: Any) -> None:
    """For each name that a library may have, tinygrad looks at every file in the system's folders."""

    class Remembered(pathlib.PosixPath):
        is_file: Any = functools.cache(pathlib.Path.is_file)
        iterdir: Any = functools.cache(lambda folder: list(pathlib.Path.iterdir(folder)))

    c.pathlib = SimpleNamespace(**vars(pathlib) | {"Path": Remembered})
