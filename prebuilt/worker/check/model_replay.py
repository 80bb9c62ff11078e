"""The replay check of a model, whose cases come from its ONNX file."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from prebuilt.errors import Misfit, PrebuiltError
from prebuilt.inputs import onnx
from prebuilt.internals import tensors
from prebuilt.jobs.tasks.compiling import ModelReplayed, StagedModel
from prebuilt.jobs.tasks.misfits import Check
from prebuilt.onnx import onnx_tensors
from prebuilt.samples.rows import Arrays
from prebuilt.worker import progress
from prebuilt.worker.check import answers, loading, loose, notes, onnx_checks, probes, replay, values
from prebuilt.worker.check.replay import Case
from prebuilt.worker.doing_without import if_it_fits

_CURE = "try other flags or another tinygrad"
# The second is wider, since another compiler may round float16 differently.
_SAME_COMPILER, _HALF_PRECISION = 1e-3, 2e-2


class _NeedsAnswers(Exception):
    pass


class _OnTheseInputs(PrebuiltError):
    """A fault that may only mean that the model was not meant for these inputs."""


def check(request: StagedModel) -> ModelReplayed:
    progress.phase("replay check")
    try:
        return _Check(request).run()
    except _NeedsAnswers:
        return ModelReplayed(needs_answers=True)
    except _OnTheseInputs as fault:
        if request.is_sampled or not request.samples or not Path(request.samples).exists():
            raise
        return ModelReplayed(needs_samples=fault.cause)
    except replay.Refused as refusal:
        raise PrebuiltError(f"{refusal}, given by name", "check the compile script") from None
    except replay.Mismatch as mismatch:
        raise PrebuiltError(str(mismatch), _CURE) from None
    except Misfit as misfit:
        return ModelReplayed(obstacle=misfit.cause)


class _Check:
    def __init__(self, model: StagedModel) -> None:
        self.model, self.probes = model, probes.standard(model)
        tolerance = _HALF_PRECISION if model.is_half and not model.is_builtin else _SAME_COMPILER
        self.limit = values.Limit(tolerance, is_by_whole=True, whose="the un-JITted model's", noun="output ")
        if (jit := loading.jits_in(model.pickle).get("")) is None:
            raise PrebuiltError("it does not hold a captured TinyJit", "check the compile script")
        declared = {name: value.dtype for name, value in onnx.read(model.original).inputs.items()}
        loading.check_inputs(jit, loading.read_metadata(model.metadata), declared, model.interface)
        loading.check_launches_on_gpu(jit)
        self.scratch, self.saved = replay.scratch_of(jit), replay.of_model(jit, self.probes[0], model.outputs)

    def run(self) -> ModelReplayed:
        references = probes.load(self.model.references, self.model.outputs)
        results, ignored = self._replay(self.probes, references)
        for probe, actual, reference in itertools.zip_longest(self.probes, results, references):
            self._require_finite(probe, actual, reference)
        # A close match with onnxruntime proves more than one with tinygrad, and saves running the un-JITted model.
        if not references or values.difference(results[-1], _as_float32(references[-1]), self.limit):
            self._require_answers([self.probes[-1]])
        _check_buffers(self.saved.results)
        if len(ignored) == len(self.model.interface):
            ignored = self._ignored_on_other_values(results[-1])
        if ignored:
            progress.notice(f"the model's output did not respond to {', '.join(ignored)}")
        opinion = loose.Opinion(False)
        if references:
            try:
                opinion = loose.compare(self.model.original, results, references, self.model.is_half)
            except PrebuiltError as error:
                raise _OnTheseInputs(error.cause, error.cure) from None
        if opinion.doubt:
            progress.notice(opinion.doubt)
        return ModelReplayed(opinion.agrees, notes.kernel_count(self.saved.jit))

    def _replay(self, chain: list[Arrays], references: list[Arrays]) -> tuple[list[Arrays], list[str]]:
        """The results, and the inputs that moved neither the pickle's result nor the model's."""
        cases = [Case(list(probe.values()), answers.to(self.model, probe)) for probe in chain]
        results = replay.replay(self.saved, self.scratch, cases, self.limit)
        if len(results[0]) != len(self.model.outputs):
            raise PrebuiltError(f"it returns {len(results[0])} outputs, expected {len(self.model.outputs)}", _CURE)
        unmoved = dict(replay.unmoved(self.saved.call, cases, results))
        doubted = (step for step in unmoved.values() if not (references and replay.are_equal(*references[step])))
        self._require_answers([probe for step in doubted for probe in chain[step]])
        return results, list(unmoved)

    def _require_answers(self, needed: list[Arrays]) -> None:
        """Ask for the un-JITted model's answers to these probes. The check runs again once they are there."""
        if unanswered := [probe for probe in needed if not answers.to(self.model, probe)]:
            for probe in unanswered:
                answers.ask(self.model, probe)
            raise _NeedsAnswers

    def _require_finite(self, probe: Arrays, actual: Arrays, reference: Arrays | None) -> None:
        """Raise for NaN or infinity, unless the model means to give it, as in a masked score."""
        for name, found in actual.items():
            if (odd := ~np.isfinite(found)).any():
                reference = reference or self._meant_infinities(probe)
                meant = reference[name] if reference and reference[name].size == found.size else None
                if meant is None or (meant.reshape(found.shape) != found)[odd].any():
                    raise self._not_finite(name, probe)

    def _not_finite(self, output: str, probe: Arrays) -> _OnTheseInputs:
        cause, cure = (
            f"its output {output} holds NaN or infinity on",
            "check the weights, and try FLOAT16=0 if it is set",
        )
        if self.model.is_sampled:
            return _OnTheseInputs(f"{cause} its samples", cure)
        suspects = [name for name in probe if self._is_finite_with_another(name, probe, output)] or list(probe)
        return _OnTheseInputs(
            f"{cause} synthetic inputs, with made-up values of {', '.join(suspects)}",
            f"if those are not valid for it, give qualify='agreement' and samples=; otherwise {cure}",
        )

    def _is_finite_with_another(self, name: str, probe: Arrays, output: str) -> bool:
        """Whether the output is finite with another value for this input.

        Integers get only 0 or 1, since they may be indices.
        """
        is_float = probe[name].dtype.kind == "f"
        for value in (1, 0, -1, 16) if is_float else (1,) if name in self.model.divisors else (1, 0):
            self.saved.feed(list((probe | {name: np.full_like(probe[name], value)}).values()))
            if np.isfinite(self.saved.step()[output]).all():
                return True
        return False

    def _meant_infinities(self, probe: Arrays) -> Arrays | None:
        """The un-JITted model's answer, for want of onnxruntime's.

        In float16 it may overflow too, so trust it only if the file holds an infinity.
        """
        constants = onnx_tensors.float_constants(self.model.source)
        if self.model.is_half and not any(np.isinf(np.frombuffer(data, dtype)).any() for dtype, data in constants):
            return None
        self._require_answers(self.probes)
        return answers.to(self.model, probe)

    def _ignored_on_other_values(self, constant: Arrays) -> list[str]:
        """Search for inputs that change the result, since a class label rarely moves, and repeat the check on those."""
        for probe in itertools.chain(probes.sampled(self.model), probes.signed(self.model)):
            (actual,), _ = self._replay([probe], [])
            if not replay.are_equal(actual, constant) and not any(np.isnan(each).any() for each in actual.values()):
                self._require_answers([probe])
                return self._replay(probes.chain(self.probes[-1], probe), [])[1]
        raise PrebuiltError(
            f"{onnx_checks.CONSTANT} that were tried",
            "check the model's export, or give qualify='agreement' and samples= that move it",
        )


def _as_float32(arrays: Arrays) -> Arrays:
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _check_buffers(results: dict[str, Any]) -> None:
    with if_it_fits(Check.OUTPUT_BUFFER):
        for tensor in results.values():
            if (size := tensors.buffer_size(tensor.contiguous().realize())) != tensor.numel():
                raise PrebuiltError(
                    f"its output has {tensor.numel()} values in a buffer of {size}, "
                    "and openpilot reads the whole buffer",
                    "make the compile script return a contiguous tensor",
                )
