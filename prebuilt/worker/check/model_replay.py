"""The replay check: in a fresh process, does the saved pickle compute what the model does?"""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad.device import Buffer

from prebuilt.errors import PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.jobs.tasks.compiling import ModelReplayed, StagedModel
from prebuilt.onnx import onnx_tensors
from prebuilt.samples import samples
from prebuilt.samples.rows import Arrays
from prebuilt.worker import compat, progress
from prebuilt.worker.check import loading, loose, onnx_checks, probes, waiting
from prebuilt.worker.check.runner import Runner, as_arrays, as_tensors
from prebuilt.worker.compile import model, saving

_NAN = 0xFF  # in every byte, NaN as float16 and as float32
_CURE = "try other flags or another tinygrad"
_SAME_COMPILER, _HALF_PRECISION = 1e-3, 2e-2  # limits: another compiler may round float16 otherwise


def replay(request: StagedModel) -> ModelReplayed:
    if not os.environ.get("DEV"):  # then even importing tinygrad's ONNX module opens a device
        waiting.until_needed()
    waiting.open_unless_gpu()
    check = _Check(request)
    waiting.until_needed()
    progress.phase("replay check")
    return ModelReplayed(check.run(), len(compat.kernels(check.runner.jit.captured)))


class _Check:
    def __init__(self, subject: StagedModel) -> None:
        self.subject, self.outputs = subject, subject.outputs
        self.graph = onnx_checks.check_file(subject.source)
        self.dtypes = {name: value.dtype for name, value in onnx.read(subject.original).inputs.items()}
        self.tolerance = _HALF_PRECISION if subject.is_half and not subject.is_builtin else _SAME_COMPILER
        self.probes = probes.standard(subject)
        self.scratch: list[Any] | None = None

    def run(self) -> bool:
        """Returns whether the pickle also agreed with onnxruntime."""
        subject = self.subject
        self.runner = self._load()
        if not subject.is_builtin and onnx_checks.varying_branches(self.graph):
            self.function(**as_tensors(self.probes[0]))  # it checks them, and computes nothing
        results = [self._call(probe) for probe in self.probes]
        references = probes.load(subject.references, self.outputs)
        for probe, actual, reference in itertools.zip_longest(self.probes, results, references):
            self._require_finite(probe, actual, reference)
        ignored = self._ignored(self.probes, results, references)

        if subject.awaits_unjitted:
            waiting.for_file(subject.unjitted)
        # To equal onnxruntime within the tight limit proves more than to equal tinygrad, and saves lowering it again.
        unjitted = probes.load(subject.unjitted, self.outputs)
        if unjitted or not references or not self._matches(results[-1], references[-1]):
            self._compare(results[-1], unjitted[0] if unjitted else self._unjitted(self.probes[-1]))
        _check_buffers(self.runner.result)
        if len(ignored) == len(self.subject.interface):
            ignored = self._ignored_on_other_values(results[-1])
        if ignored:
            progress.notice(f"the model's output did not respond to {', '.join(ignored)}")
        if not references:
            return False
        comparison = loose.compare(subject.original, results, references, self.subject.is_half)
        if comparison.doubt:
            progress.notice(comparison.doubt)
        return comparison.agrees

    def _load(self) -> Runner:
        jit = loading.unpickle(self.subject.pickle)
        if getattr(jit, "captured", None) is None:
            raise PrebuiltError("it does not hold a captured TinyJit", "check the compile script")
        loading.check_inputs(jit.captured, loading.read_metadata(self.subject.metadata), self.dtypes)
        loading.check_launches(jit.captured)
        return Runner(jit, self.outputs[0])

    def _call(self, probe: Arrays) -> Arrays:
        self.runner.feed(probe)
        if self.scratch is None:
            with _new_buffers() as self.scratch:
                actual = self.runner.step()
        else:
            for buffer in filter(Buffer.is_allocated, self.scratch):
                saving.fill(buffer, _NAN)  # scratch is not saved, so no result may depend on it
            actual = self.runner.step()
        if len(actual) != len(self.outputs):
            raise PrebuiltError(f"it returns {len(actual)} outputs, expected {len(self.outputs)}", _CURE)
        return dict(zip(self.outputs, actual.values(), strict=True))

    @functools.cached_property
    def function(self) -> Any:
        return model.function_of(self.subject)

    def _unjitted(self, probe: Arrays) -> Arrays:
        return as_arrays(self.function(**as_tensors(probe)), self.outputs[0])

    def _require_finite(self, probe: Arrays, actual: Arrays, reference: Arrays | None) -> None:
        """An infinity that the model means to give, as in a masked score, may stay."""
        for name, values in actual.items():
            if (odd := ~np.isfinite(values)).any():
                reference = reference or self._meant_infinities(probe)
                meant = reference[name] if reference and reference[name].size == values.size else None
                if meant is None or (meant.reshape(values.shape) != values)[odd].any():
                    raise PrebuiltError(
                        f"its output {name} holds NaN or infinity on synthetic inputs",
                        "check the weights and that inputs between 0 and 1 are valid, and try FLOAT16=0 if it is set",
                    )

    def _meant_infinities(self, probe: Arrays) -> Arrays | None:
        """Without onnxruntime. In float16 the un-JITted model may overflow too, so the file must hold one."""
        constants = onnx_tensors.float_constants(self.subject.source)
        if self.subject.is_half and not any(np.isinf(np.frombuffer(data, dtype)).any() for dtype, data in constants):
            return None
        return self._unjitted(probe)

    def _ignored(self, chain: list[Arrays], results: list[Arrays], references: list[Arrays]) -> list[str]:
        """The inputs that moved neither the pickle's result nor the model's."""
        ignored = []
        for index, name in enumerate(chain[0]):
            step = slice(index, index + 2)
            if _equal(*results[step]):
                if not (references and _equal(*references[step])) and not _equal(*map(self._unjitted, chain[step])):
                    raise PrebuiltError(f"it ignores its input {name}, which the model uses", _CURE)
                ignored.append(name)
        return ignored

    def _ignored_on_other_values(self, constant: Arrays) -> list[str]:
        """Looks for inputs that move the result, as a label needs, and repeats the check on those."""
        for probe in itertools.chain(self._samples(), probes.signed(self.subject)):
            actual = self._call(probe)
            if not _equal(actual, constant) and not any(np.isnan(values).any() for values in actual.values()):
                self._compare(actual, self._unjitted(probe))
                chain = probes.chain({name: self.probes[-1][name] for name in self.subject.interface}, probe)
                return self._ignored(chain, [self._call(each) for each in chain], [])
        raise PrebuiltError(
            f"{model.CONSTANT} that were tried",
            "check the model's export, or give qualify='agreement' and samples= that move it",
        )

    def _samples(self) -> Iterator[Arrays]:
        if self.subject.samples and Path(self.subject.samples).exists():  # on a far machine, looking has them sent
            scratch = Path(tempfile.mkdtemp(dir=self.subject.references.parent))
            for row in samples.prepare(self.subject.samples, self.subject.interface, scratch):
                yield {name: row[name] for name in self.subject.interface}

    def _matches(self, actual: Arrays, wanted: Arrays) -> bool:
        return all(
            values.dtype == np.float32
            and values.shape == wanted[name].shape
            and loose.within(values, wanted[name], self.tolerance).all()
            for name, values in actual.items()
        )

    def _compare(self, actual: Arrays, wanted: Arrays) -> None:
        for name, values in actual.items():
            if values.dtype != np.float32 or values.shape != wanted[name].shape:
                raise PrebuiltError(
                    f"its output {name} is {values.dtype} {values.shape}, expected float32 {wanted[name].shape}",
                    "check the compile script",
                )
            if (far := ~loose.within(values, wanted[name], self.tolerance)).any():
                error = np.abs(values[far] - wanted[name][far]).max()
                raise PrebuiltError(f"its output {name} is up to {error:.3g} away from the un-JITted model's", _CURE)


@contextlib.contextmanager
def _new_buffers() -> Iterator[list[Any]]:
    """Collects the device memory that is allocated meanwhile: for a model's first call, its scratch."""
    allocate, found = Buffer.allocate, []

    def noting(buffer: Any, opaque: Any = None, *args: Any, **kwargs: Any) -> Any:
        if opaque is None and buffer._base is None and buffer.device not in ("NPY", "PYTHON"):
            found.append(buffer)
        return allocate(buffer, opaque, *args, **kwargs)

    Buffer.allocate = noting
    try:
        yield found
    finally:
        Buffer.allocate = allocate


def _equal(left: Arrays, right: Arrays) -> bool:
    return all(np.array_equal(left[name], right[name]) for name in left)


def _check_buffers(result: Any) -> None:
    for tensor in result.values() if isinstance(result, dict) else [result]:
        size = tensor.contiguous().realize().uop.base.buffer.size
        if size != tensor.numel():
            raise PrebuiltError(
                f"its output has {tensor.numel()} values in a buffer of {size}, and openpilot reads the whole buffer",
                "make the compile script return a contiguous tensor",
            )
