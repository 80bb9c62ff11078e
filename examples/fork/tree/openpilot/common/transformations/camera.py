from typing import NamedTuple


class Camera(NamedTuple):
    width: int
    height: int


ROAD = Camera(64, 32)
