"""How the supported versions of tinygrad (0.11 to 0.14) differ in their flags, JITs and kernels.

Forks pin commits between releases, so each difference is found by feature, never by version number.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prebuilt.errors import PrebuiltError
from prebuilt.records.flags import RENDERERS

Size = tuple[int, ...]
_MESA = "runtime/support/compiler_mesa.py"


class Kernel(NamedTuple):
    name: str
    binary: bytes
    source: str
    uops: list[Any]
    groups: tuple[float, ...]
    local_size: Size | None


def respell_flags(package: str) -> None:
    """Before 0.13, DEV named a device alone and another flag chose its renderer. Runs before import."""
    device, _, renderer = os.environ.get("DEV", "").partition(":")
    if not renderer:
        return
    helpers = _source(package, "helpers.py")
    if "class Target" in helpers:
        return
    # 0.11 has no IR3, and 0.12's refuses every Python before 3.14.
    if renderer == "IR3" and ("QCOM_IR3" not in helpers or "(3,14)" in _source(package, _MESA)):
        raise PrebuiltError(f"DEV=QCOM:IR3 needs a tinygrad newer than 0.12, and {package} is not", "update it")
    if f'"{device}_{renderer}"' in helpers:
        os.environ.update({"DEV": device, f"{device}_{renderer}": "1"})
    elif renderer == "LLVM":
        os.environ["DEV"] = "LLVM"


def _source(package: str, name: str) -> str:
    with open(os.path.join(package, name), encoding="utf-8") as file:
        return file.read()


def known_cause(error: Exception) -> str:
    """Plain words for an error that tinygrad reports obscurely."""
    if "defined with type" in str(error):  # typed pointers, which LLVM 15 dropped
        return "DEV=CPU:LLVM needs LLVM 15 or later; install it, name its library in LLVM_PATH, or use profile='cpu'"
    return ""


def selected_device() -> str:
    """The default device and the renderer that it has really chosen, as DEV spells them today."""
    from tinygrad import Device

    renderer = type(Device.default.renderer).__name__
    return ":".join([Device.DEFAULT.partition(":")[0], *(name for name in RENDERERS if name in renderer)])


def onnx_runner(path: str) -> Any:
    try:
        module = importlib.import_module("tinygrad.nn.onnx")
    except ModuleNotFoundError:
        module = importlib.import_module("tinygrad.frontend.onnx")
    return module.OnnxRunner(path)


def fixed_arguments(runner: Any) -> dict[str, tuple[int, ...]]:
    """By operator, the positions that the runner reads as Python values, once."""
    return dict(getattr(importlib.import_module(type(runner).__module__), "required_input_python_consts", {}))


def expected_inputs(captured: Any) -> dict[str | int, tuple[Size, Any, str]]:
    """Shape, dtype and device of each input of a captured JIT. The shape is () where it is flat."""
    described = getattr(captured, "expected_input_info", None) or getattr(captured, "expected_st_vars_dtype_device", ())
    return {
        name: (_view_shape(view), dtype, device)
        for name, (view, _, dtype, device) in zip(captured.expected_names, described, strict=False)
    }


def _view_shape(view: Any) -> Size:
    if not hasattr(view, "op"):
        return tuple(view.shape)
    return tuple(view.marg) if view.op.name == "RESHAPE" else ()


def _linear(captured: Any) -> Any:
    return getattr(captured, "linear", None)  # from 0.13 a graph of UOps; before, a list of ExecItems


def _kernel(program: Any) -> Kernel:
    if hasattr(program, "uops"):
        return Kernel(
            program.function_name,
            getattr(program, "lib", None) or b"",
            program.src,
            program.uops,
            tuple(program.global_size or ()),
            program.local_size and tuple(program.local_size),
        )
    parts, info = {part.op.name: part for part in program.src}, program.arg
    return Kernel(
        info.function_name,
        parts["BINARY"].arg,
        parts["SOURCE"].arg,
        list(parts["LINEAR"].src),
        info.global_size,
        info.local_size,
    )


def batches(captured: Any) -> list[list[Kernel]]:
    """The kernels in order, grouped as they are submitted. Before 0.13 they are batched after loading."""
    if (linear := _linear(captured)) is None:
        runners = [item.prg for item in captured.jit_cache if hasattr(item.prg, "p")]
        return [[_kernel(r.p)._replace(binary=getattr(r, "lib", None) or r.p.lib)] for r in runners]
    found = []
    for call in linear.src:
        body = call.src[0]
        calls = body.src[0].src if body.arg == "graph" else [call]
        found.append([_kernel(each.src[0]) for each in calls if each.src[0].op.name == "PROGRAM"])
    return [batch for batch in found if batch]


def kernels(*captures: Any) -> list[Kernel]:
    return [kernel for captured in captures for batch in batches(captured) for kernel in batch]


def load_programs(captured: Any) -> Iterator[tuple[Kernel, Any]]:
    """Hand each kernel to its device's program loader."""
    if (linear := _linear(captured)) is None:
        runners = [item.prg for item in captured.jit_cache if hasattr(item.prg, "p")]
        yield from ((_kernel(runner.p), runner._prg) for runner in runners)
        return
    from tinygrad.engine.realize import get_runtime

    for call in linear.toposort(gate=lambda uop: uop.op.name != "PROGRAM"):
        if call.op.name == "CALL" and call.src[0].op.name == "PROGRAM":
            yield _kernel(call.src[0]), get_runtime(call.src[1].device, call.src[0])


def buffers(captured: Any) -> list[Any]:
    """The base buffers that a captured JIT holds, with data or without."""
    if (linear := _linear(captured)) is None:
        found = [buffer for item in captured.jit_cache for buffer in item.bufs if buffer is not None]
    else:
        graph = linear.toposort(gate=lambda uop: uop.op.name != "PROGRAM")
        found = [uop.buffer for uop in graph if uop.op.name == "BUFFER"]
    return list({id(buffer.base): buffer.base for buffer in found}.values())


def is_image(uop: Any) -> bool:
    """Whether a kernel parameter is a texture: told by its dtype, and from 0.14 by its shape."""
    return hasattr(uop.dtype, "shape") or (hasattr(uop.arg, "slot") and len(uop._shape or ()) == 3)


def parameters(kernel: Kernel) -> list[Any]:
    return [uop for uop in kernel.uops if uop.op.name in ("PARAM", "DEFINE_GLOBAL")]


def with_pointer_types(uops: list[Any]) -> list[Any]:
    """Before 0.14, C needs the pointer types and casts that lowering for IR3 leaves out."""
    from tinygrad import dtype

    if not hasattr(dtype, "PtrDType"):
        return uops
    typed: dict[Any, Any] = {}
    lines = []
    for uop in uops:
        line = uop.replace(src=tuple(typed.get(source, source) for source in uop.src))
        if line.op.name == "INDEX":
            line = line.replace(dtype=line.src[0].dtype)
        elif line.op.name in ("LOAD", "STORE") and line.src[0].op.name == "INDEX":
            index, value = line.src[0], line if line.op.name == "LOAD" else line.src[1]
            if value.dtype.count > 1 and not is_image(index):
                lines.append(index.cast(value.dtype.ptr(index.dtype.size, index.dtype.addrspace)))
                line = line.replace(src=(lines[-1], *line.src[1:]))
        lines.append(typed.setdefault(uop, line))
    return list(dict.fromkeys(lines))


def drop_qualcomm_compiler(ops_qcom: Any) -> None:
    """Qualcomm's compiler exists on the device alone. Loading a pickle must not ask for it."""
    from tinygrad.device import Compiler

    class Absent(Compiler):  # type: ignore[misc]
        def __init__(self, *_: Any) -> None:
            super().__init__()

        def compile(self, source: str) -> bytes:
            raise PrebuiltError("DEV=QCOM compiles on a device only", "the profile qcom-ir3 builds on a PC")

    if hasattr(ops_qcom, "QCOMCompiler"):
        ops_qcom.QCOMCompiler = Absent
        return

    def without_compiler(self: Any, target: Any) -> None:
        self.target, self.compiler = target, Absent()

    ops_qcom.QCOMCLRenderer.__init__ = without_compiler


def on_program_load(realize: Any, loaded: Callable[[Kernel, Any], None]) -> None:
    """Call `loaded` with each kernel and the runtime's program object for it."""
    if hasattr(realize, "get_runtime"):
        get_runtime = realize.get_runtime

        def hooked(device: str, program: Any, *args: Any, **kwargs: Any) -> Any:
            runtime = get_runtime(device, program, *args, **kwargs)
            if device == "QCOM":
                loaded(_kernel(program), runtime)
            return runtime

        realize.get_runtime = hooked
        return
    initialise = realize.CompiledRunner.__init__

    def hooked_init(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if self.p.device == "QCOM":
            loaded(_kernel(self.p), self._prg)

    realize.CompiledRunner.__init__ = hooked_init


def choose_local_sizes(realize: Any, choose: Callable[[str, Size, int], Size]) -> None:
    """Use `choose(name, global size, thread limit)` where tinygrad would time sizes on the GPU."""
    if not hasattr(realize, "pm_optimize_local_size"):
        realize.optimize_local_size = lambda program, size, _: list(
            choose(program.name, tuple(size), program.max_threads)
        )
        return
    search = realize.pm_optimize_local_size.rewrite

    def rewrite(call: Any, *context: Any) -> Any:
        lowered = call.src[0] if call.op.name == "CALL" else None
        if lowered is not None and lowered.op.name == "PROGRAM" and lowered.arg.local_size is None:
            program = realize.get_runtime("QCOM", lowered)
            size = choose(program.name, lowered.arg.global_size, program.max_threads)
            realize.local_size_cache[lowered.key] = size
        return search(call, *context)

    realize.pm_optimize_local_size.rewrite = rewrite


def cpu_function(name: str, source: str) -> Any:
    """Compile one C function with tinygrad's CPU device. The result's `fxn` is the function."""
    from tinygrad import device

    cpu = device.Device["CPU"]
    binary = cpu.compiler.compile_cached(source)
    if hasattr(device, "TinyELF"):
        return cpu.runtime(device.TinyELF(binary, name, cpu.renderer.target, ()))
    return cpu.runtime(name, binary)


def struct_fields(struct: Any) -> list[tuple[str, type]]:
    fields = getattr(struct, "_real_fields_", None) or struct._fields_
    return [(field[0], field[1]) for field in fields]
