"""Does tinygrad start with these flags?"""


def probe() -> dict[str, str]:
    from tinygrad import Device, Tensor

    renderer = type(Device.default.renderer).__name__
    if (Tensor([1.0, 2.0]) * 2).tolist() != [2.0, 4.0]:
        raise ArithmeticError("a test kernel gave a wrong result")
    return {"device": Device.DEFAULT, "renderer": renderer}
