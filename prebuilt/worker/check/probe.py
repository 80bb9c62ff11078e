"""Does tinygrad start with these flags?"""

from prebuilt.jobs.tasks import Nothing
from prebuilt.jobs.tasks.compiling import Started


def probe(request: Nothing) -> Started:
    from tinygrad import Device, Tensor

    renderer = type(Device.default.renderer).__name__
    if (Tensor([[1.0] * 64] * 4) * 2).sum(axis=1).tolist() != [128.0] * 4:
        raise ArithmeticError("a test kernel gave a wrong result")
    return Started(renderer)
