"""Does tinygrad start with these flags?"""

from prebuilt.tasks import Nothing
from prebuilt.tasks.compiling import Probed


def probe(request: Nothing) -> Probed:
    from tinygrad import Device, Tensor

    renderer = type(Device.default.renderer).__name__
    if (Tensor([[1.0] * 64] * 4) * 2).sum(axis=1).tolist() != [128.0] * 4:
        raise ArithmeticError("a test kernel gave a wrong result")
    return Probed(renderer)
