"""Puts the Maker under tinygrad's lowering: `do_to_program` from 0.13, and `get_program` before.

tinygrad's own tables in memory stay on top, so a script gets each kernel at the moment that it would alone.
"""

import functools
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

from prebuilt.worker import compat
from prebuilt.worker.inject.kernel_cache.maker import Maker, Method

# These work in a fork. Others hold a GPU or a pipe, so their binaries are made here, one at a time.
_FORKABLE_COMPILERS = ("Clang", "LLVM", "IR3")
_LATER = b"compiled later"  # in a kernel's entry, in place of the binary, which has an entry of its own


class Kernels:
    def __init__(self, maker: Maker) -> None:
        self._maker = maker
        self._upcoming: dict[Any, str] = {}  # the device of each graph in the present schedule
        self._asked: set[bytes] = set()
        self._lowering = False

    def hook_compilers(self, device: Any) -> None:
        """tinygrad's own table of binaries knows no settings or patches, and would hand back a damaged one."""
        compile_cached = device.Compiler.compile_cached

        def cached(compiler: Any, source: str) -> Any:
            if self._maker.in_worker and self._lowering:
                return _LATER
            if compiler.cachekey is None:
                return compile_cached(compiler, source)
            return self._maker.binary(compiler, source, lambda: compile_cached(compiler, source))

        device.Compiler.compile_cached = cached
        device.diskcache_get = device.diskcache_put = lambda *_: None

    def hook_codegen(self, codegen: Any) -> None:
        if hasattr(codegen, "do_to_program"):
            codegen.do_to_program = self._in_place_of(codegen.do_to_program)

    def hook_engine(self, realize: Any) -> None:
        if hasattr(realize, "compile_linear"):
            realize.compile_linear = self._looking_ahead(realize.compile_linear, _calls)
        elif hasattr(realize, "run_schedule"):
            realize.get_program = self._in_place_of(realize.get_program)
            realize.run_schedule = self._looking_ahead(realize.run_schedule, _items)
        if hasattr(realize, "get_worker_pool"):  # 0.14's own workers see none of a script's settings or patches
            realize.get_worker_pool = lambda: None

    def _looking_ahead(self, run: Any, graphs_of: Callable[[Any], dict[Any, str]]) -> Any:
        def looking_ahead(schedule: Any, *args: Any, **kwargs: Any) -> Any:
            outer, self._upcoming = self._upcoming, graphs_of(schedule)
            try:
                with self._maker.conditions.watch.steady():
                    return run(schedule, *args, **kwargs)
            finally:
                self._upcoming = outer

        return looking_ahead

    def _in_place_of(self, lower: Any) -> Any:
        def lowered(ast: Any, renderer: Any = None, *args: Any, **kwargs: Any) -> Any:
            if compat.is_finished_kernel(ast) or self._is_candidate():
                return lower(ast, renderer, *args, **kwargs)
            is_usual = renderer is not None and not args and not kwargs
            with self._maker.conditions.watch.steady():
                program = self._from_maker(lower, ast, renderer) if is_usual else None
            self._asked.add(ast.key)
            if program is None:
                program = self._lower_here(lower, ast, renderer, *args, **kwargs)
                self._maker.count_kernel()
            return program

        return lowered

    def _is_candidate(self) -> bool:
        """A beam search tries thousands, within the lowering of a kernel or in a pool of its own."""
        in_pool = multiprocessing.current_process().daemon and "tinygrad.codegen.opt.search" in sys.modules
        return self._lowering or in_pool

    def _from_maker(self, lower: Any, ast: Any, renderer: Any) -> Any:
        conditions = self._maker.conditions
        if conditions.setting("BEAM") or getattr(ast.arg, "beam", 0):  # it times kernels on the device
            return None
        identify = functools.partial(self._maker.identify, lambda: conditions.of_renderer(renderer))
        if (name := identify()) is None:
            return None
        device = self._upcoming.get(ast)
        compiler = getattr(renderer, "compiler", None)
        if compiler is None and device:
            compiler = sys.modules["tinygrad.device"].Device[device].compiler

        def beside() -> list[Any]:
            same_device = (graph for graph, where in self._upcoming.items() if where == device)
            return [graph for graph in same_device if graph.key not in self._asked]

        make = functools.partial(self._lower_in_worker, lower, renderer, compiler)
        method = Method(name, make, is_kernel=True, is_current=lambda: identify() == name)
        program = self._maker.get(method, ast, beside)
        return None if program is None else _with_binary(program, compiler)

    def _lower_in_worker(self, lower: Any, renderer: Any, compiler: Any, ast: Any) -> Any:
        program = self._lower_here(lower, ast, renderer)
        if any(name in type(compiler).__name__ for name in _FORKABLE_COMPILERS) and compiler.cachekey:
            compiler.compile_cached(_source(program))  # for the parent to find in the cache
        return program

    def _lower_here(self, lower: Any, *args: Any, **kwargs: Any) -> Any:
        _forget_kernel_names()
        self._lowering = True
        try:
            return lower(*args, **kwargs)
        finally:
            self._lowering = False


def _calls(linear: Any) -> dict[Any, str]:
    return {call.src[0]: str(call.device) for call in linear.src if call.src and call.src[0].op.name == "SINK"}


def _items(schedule: list[Any]) -> dict[Any, str]:
    return {item.ast: item.bufs[0].device for item in schedule if item.ast.op.name == "SINK"}


def _source(program: Any) -> Any:
    return program.src if hasattr(program, "uops") else next(p.arg for p in program.src if p.op.name == "SOURCE")


def _with_binary(program: Any, compiler: Any) -> Any:
    if hasattr(program, "uops"):
        if getattr(program, "lib", None) == _LATER:
            program.lib = compiler.compile_cached(program.src)
        return program
    parts = (
        part.replace(arg=compiler.compile_cached(_source(program))) if part.arg == _LATER else part
        for part in program.src
    )
    return program.replace(src=tuple(parts))


def _forget_kernel_names() -> None:
    """Before 0.14 a kernel's name counts the namesakes lowered before it, which a warm cache skips."""
    for module, owner in (("postrange", "Scheduler"), ("kernel", "Kernel")):
        counter = getattr(sys.modules.get(f"tinygrad.codegen.opt.{module}"), owner, None)
        getattr(counter, "kernel_cnt", {}).clear()
