"""Work-group sizes for a cross build. On a device tinygrad finds them by timing the GPU."""

import itertools
import math
import re
from collections.abc import Callable, Iterable

from prebuilt.errors import PrebuiltError
from prebuilt.internals.kernels import Kernel, Size
from prebuilt.storage import documents

FORMAT = 1
_THREADS = 128  # two waves of 64: within every kernel's register limit


def label(name: str, work_size: Iterable[float]) -> str:
    """A kernel's name in the table.

    It is the same for either renderer, and leaves out the counter that ends some names.
    """
    return f"{re.sub(r'n[0-9]+$', '', name)} {'x'.join(str(round(size)) for size in work_size)}"


def export(kernels: Iterable[Kernel]) -> dict[str, object]:
    sizes = {
        label(k.name, (groups * size for groups, size in zip(k.groups, k.local_size, strict=True))): k.local_size
        for k in kernels
        if k.local_size
    }
    return {"format": FORMAT, "work_groups": sizes}


def by_rule(work_size: Size, limit: int) -> Size:
    """The largest group that divides the work, widest along the axis whose memory is adjacent."""
    most = min(limit, _THREADS)
    divisors = [[size for size in range(1, most + 1) if total % size == 0] for total in work_size]
    legal = (sizes for sizes in itertools.product(*divisors) if math.prod(sizes) <= most)
    return max(legal, key=lambda sizes: (math.prod(sizes), sizes))


def chooser(path: str | None) -> Callable[[str, Size, int], Size]:
    tuned = _read(path) if path else {}

    def choose(name: str, work_size: Size, limit: int) -> Size:
        size = tuned.get(label(name, work_size))
        # IR3 launches whole groups only, and may need more registers than Qualcomm's compiler did.
        if size and math.prod(size) <= limit and not any(map(int.__mod__, work_size, size)):
            return size
        return by_rule(work_size, limit)

    return choose


def tuned_count(path: str, kernels: Iterable[Kernel]) -> int:
    tuned = _read(path)
    return sum(
        tuned.get(name) == size
        for kernel in kernels
        for name, size in export([kernel])["work_groups"].items()  # type: ignore[attr-defined]
    )


def _read(path: str) -> dict[str, Size]:
    document = documents.read(path)
    documents.check_format(document, FORMAT, path)
    sizes = document.get("work_groups")
    if not isinstance(sizes, dict) or not all(
        isinstance(size, list) and len(size) == 3 and all(type(n) is int and n > 0 for n in size)
        for size in sizes.values()
    ):
        raise PrebuiltError(
            f"{path}: each work group must be three positive integers",
            "export them again with prebuilt inspect PICKLE --work-groups FILE",
        )
    return {name: tuple(size) for name, size in sizes.items()}
