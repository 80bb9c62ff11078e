"""Which device and renderer this process has chosen. Asking tinygrad for its default would try each one in turn."""

import contextlib
import os
import sys
from typing import Any

from prebuilt.errors import PrebuiltError
from prebuilt.internals import relying
from prebuilt.records import flags


def _setting() -> Any:
    """tinygrad's DEV setting. None in a tinygrad that only reads the environment variable."""
    setting = getattr(sys.modules.get("tinygrad.helpers"), "DEV", None)
    return setting if hasattr(setting, "target") else None


def chosen() -> str:
    """The chosen device in DEV's syntax; empty if the choice is left to tinygrad."""
    from tinygrad import Device

    if (setting := _setting()) is not None:
        return flags.device_and_renderer({"DEV": repr(setting)})
    assigned = {"DEV": vars(Device)["DEFAULT"]} if "DEFAULT" in vars(Device) else {}
    return flags.device_and_renderer(dict(os.environ) | assigned)


def renderer_name(device: str) -> str:
    """The class name of a device's renderer. It opens no other device."""
    from tinygrad import Device

    opened = Device[device]
    with relying((AttributeError,)):
        return type(opened.renderer).__name__


def with_renderer(device: str) -> str:
    """The device's name, with the renderer that it really uses."""
    return ":".join([device, *(name for name in flags.RENDERERS if name in renderer_name(device))])


@relying()
def opened() -> set[str]:
    from tinygrad import Device

    return {name.partition(":")[0] for name in Device._opened_devices} - {"DISK", "NPY"}


@relying()
def print_instructions(binary: bytes) -> None:
    from tinygrad import Device

    Device.default.compiler.disassemble(binary)


@relying()
def choose_ir3() -> None:
    """Select the IR3 renderer, which decides how the Adreno runtime reads kernels.

    It is too late once the device is open.
    """
    from tinygrad import helpers

    if "QCOM" in opened():
        return
    if (setting := _setting()) is not None:
        setting.value = flags.IR3
    elif hasattr(helpers, "QCOM_IR3"):
        helpers.QCOM_IR3.value = 1


def respell_flags(package: str) -> None:
    """Split DEV=DEVICE:RENDERER into the two flags that some tinygrads expect. Call it before tinygrad is imported."""
    device, _, renderer = os.environ.get("DEV", "").partition(":")
    if not renderer or "class Target" in (helpers := _source(package, "helpers.py")):
        return
    mesa = _source(package, "runtime/support/compiler_mesa.py")
    if renderer == "IR3" and ("IR3" not in mesa or "(3,14)" in mesa):  # the first IR3 compiler needed Python 3.14
        raise PrebuiltError(f"DEV=QCOM:IR3 needs a tinygrad newer than 0.12, and {package} is not", "update it")
    if f'"{device}_{renderer}"' in helpers:
        os.environ.update({"DEV": device, f"{device}_{renderer}": "1"})
    elif renderer == "LLVM" and _source(package, "runtime/ops_llvm.py"):
        os.environ["DEV"] = "LLVM"


def _source(package: str, name: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(os.path.join(package, name), encoding="utf-8") as file:
        return file.read()
    return ""


def known_cause(error: Exception) -> str:
    """Plain words for an error that tinygrad reports obscurely."""
    if "defined with type" in str(error):  # tinygrad's code needs opaque pointers, which it first gets from LLVM 16
        return "DEV=CPU:LLVM needs LLVM 16 or later; install it, name its library in LLVM_PATH, or use profile='cpu'"
    return ""
