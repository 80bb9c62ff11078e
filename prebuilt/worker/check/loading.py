"""Unpickles an output, and checks a model against its metadata."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from prebuilt.errors import PrebuiltError
from prebuilt.jobs.tasks.loading import LoadCheck, Loaded
from prebuilt.loading.unpickling import DevicelessLoader, Loader
from prebuilt.loading.unpickling import captured_jits as captured_jits
from prebuilt.storage.files import open_joined
from prebuilt.worker import compat

_METADATA_KEYS = ("model_checkpoint", "output_slices", "input_shapes", "output_shapes")


def unpickle(path: Path, loader: type[Loader] = Loader) -> Any:
    with _opened(path) as file:
        return loader(file).ready_to_run()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with open_joined(path) as file:
        try:
            yield file
        except PrebuiltError:
            raise
        except Exception as error:
            raise PrebuiltError(
                f"it does not load on this tinygrad ({type(error).__name__}: {error})",
                "it was probably made with another tinygrad, so compile it again",
            ) from None


def read_metadata(path: Path) -> dict[str, Any]:
    metadata = unpickle(path)
    if not isinstance(metadata, dict) or not all(key in metadata for key in _METADATA_KEYS[1:]):
        raise PrebuiltError(f"its metadata is not a dict of {', '.join(_METADATA_KEYS)}", "check the metadata script")
    return metadata


def check_inputs(captured: Any, metadata: dict[str, Any], dtypes: Mapping[str, str]) -> None:
    """`dtypes` is what the ONNX declared, where that is known: the metadata has no types."""
    expected, listed = compat.expected_inputs(captured), metadata["input_shapes"]
    # The host's script also lists weights that an old exporter declared as inputs.
    required = set(dtypes or listed)
    if set(expected) != required or not required <= set(listed):
        raise PrebuiltError(
            f"it takes the inputs {sorted(expected, key=str)}, but its metadata lists {sorted(listed)}",
            "compile both again",
        )
    for name, (shape, dtype, _) in expected.items():
        wanted = tuple(size or 1 for size in listed[name])
        if shape and shape != wanted:
            raise PrebuiltError(
                f"its input {name} has the shape {shape}, but its metadata says {wanted}", "compile both again"
            )
        declared = dtypes.get(str(name), numpy_name(dtype))
        if numpy_name(dtype) not in (declared, declared.replace("float16", "float32")):
            raise PrebuiltError(
                f"its input {name} is {numpy_name(dtype)}, but the model's is {declared}", "compile it again"
            )


def numpy_name(dtype: Any) -> str:
    import numpy as np

    return str(np.dtype(dtype.fmt).name) if dtype.fmt else str(dtype.name)


def check_launches(captured: Any) -> None:
    """Have the device's own loader parse each kernel, and hold its launch size to the loader's limit."""
    for kernel, program in compat.load_programs(captured):
        limit = getattr(program, "max_threads", None)
        if limit and kernel.local_size and math.prod(kernel.local_size) > limit:
            raise PrebuiltError(
                f"its kernel {kernel.name} has the work group {kernel.local_size}, over the limit of {limit} threads",
                "compile it again",
            )


def load_check(request: LoadCheck) -> Loaded:
    with _opened(request.path) as file:
        loader = DevicelessLoader(file) if request.is_deviceless else Loader(file)
        jits = dict(captured_jits(loader.load() if request.is_deviceless else loader.ready_to_run()))
    if not request.is_deviceless:
        for captured in jits.values():
            check_launches(captured)
    if request.metadata:
        if "" not in jits:
            raise PrebuiltError("it does not hold a captured TinyJit", "compile it again")
        check_inputs(jits[""], read_metadata(request.metadata), request.dtypes)
    return Loaded(loader.fixed_identities())


def input_shapes(request: Path) -> dict[str, list[int]]:
    return {name: list(shape) for name, shape in read_metadata(request)["input_shapes"].items()}
