"""Runs the steps of a build that makes one model from another."""

from prebuilt.jobs.job import Job
from prebuilt.kinds import Spec
from prebuilt.kinds.aihub import AIHubSpec
from prebuilt.kinds.quantize import QuantizeSpec
from prebuilt.records.built import Built
from prebuilt.workstation.hub import aihub_steps, quantize_steps


def run(spec: Spec, job: Job) -> Built:
    if isinstance(spec, QuantizeSpec):
        return quantize_steps.run(spec, job)
    assert isinstance(spec, AIHubSpec)
    return aihub_steps.run(spec, job)
