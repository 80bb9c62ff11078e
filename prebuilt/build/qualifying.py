"""From a recorded build to its trial."""

from pathlib import Path

from prebuilt import kinds
from prebuilt.build.executor import Executor
from prebuilt.children.job import Job
from prebuilt.errors import PrebuiltError, UsageError
from prebuilt.kinds.model import ModelSpec
from prebuilt.qualify.trial import Subject, Trial
from prebuilt.records.record import AnyRecord, Qualification, Record


def subject_of(job: Job, record: AnyRecord, folder: Path) -> Subject:
    """The record's outputs are in `folder`."""
    spec = kinds.spec_of(job.recipe)
    if not isinstance(spec, ModelSpec):
        raise UsageError(f"{job.name} is not a PrebuiltModel, so it cannot be qualified", "name a model")
    return Subject(job, folder / spec.pickle, folder / spec.metadata, spec.input_shapes, record.outputs)


def trial_of(job: Job, record: AnyRecord, folder: Path, asked: Qualification, executor: Executor) -> Trial:
    if not isinstance(record, Record):
        raise PrebuiltError("an old record cannot hold a receipt", "run prebuilt adopt first")
    return Trial(subject_of(job, record, folder), record, asked, executor.measure)
