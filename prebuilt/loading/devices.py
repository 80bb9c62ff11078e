"""Which device this process has chosen. Asking tinygrad for its default would try each one in turn."""

import os
from typing import Any

from prebuilt.records import flags


def _setting() -> Any:
    """DEV as tinygrad holds it. Before 0.13 there is only the environment."""
    from tinygrad import helpers

    setting = getattr(helpers, "DEV", None)
    return setting if hasattr(setting, "target") else None


def chosen() -> str:
    """Spelled as DEV is; empty if the choice is left to tinygrad."""
    from tinygrad import Device

    if (setting := _setting()) is not None:
        return flags.device_and_renderer({"DEV": repr(setting)})
    assigned = {"DEV": vars(Device)["DEFAULT"]} if "DEFAULT" in vars(Device) else {}
    return flags.device_and_renderer(dict(os.environ) | assigned)


def with_renderer(device: str) -> str:
    """Opens this device alone, and adds the renderer that it has really taken."""
    from tinygrad import Device

    renderer = type(Device[device].renderer).__name__
    return ":".join([device, *(name for name in flags.RENDERERS if name in renderer)])


def choose_ir3() -> None:
    """The Adreno's runtime reads a kernel by the renderer that is set. Once it is open, that is settled."""
    from tinygrad import Device, helpers

    if "QCOM" in Device._opened_devices:
        return
    if (setting := _setting()) is not None:
        setting.value = flags.IR3
    elif hasattr(helpers, "QCOM_IR3"):
        helpers.QCOM_IR3.value = 1
