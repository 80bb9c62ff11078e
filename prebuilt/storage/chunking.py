"""Which of a build's outputs may be stored in chunks."""

import re
from collections.abc import Sequence

_METADATA = r".*_metadata\.pkl"
_CAMERA_WARP = r"(dm_)?warp_\d+x\d+.*"
_ANY_WARP = r"(.*_)?warp([_.].*)?"


def chunkable(outputs: Sequence[str]) -> tuple[str, ...]:
    """The outputs that may be split.

    openpilot's daemons join a model's chunks, but open metadata and warps as whole files.
    """
    others = tuple(name for name in outputs if not re.fullmatch(f"{_METADATA}|{_CAMERA_WARP}", name))
    return tuple(name for name in others if not re.fullmatch(_ANY_WARP, name)) or others
