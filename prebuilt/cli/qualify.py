"""Measure a recorded model against onnxruntime, and pin the receipt in its record. Nothing is compiled.

With --against or --budget-ms this is a pilot: is the model as accurate and as fast as the released one?
"""

import argparse
import contextlib
import os

from prebuilt import remote
from prebuilt.cli import options
from prebuilt.cli.choosing import baseline_of, one_model
from prebuilt.core import agreement, durable, pilot, receipts, stage, verdict
from prebuilt.core.check_file import Record
from prebuilt.core.digests import Digests
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError
from prebuilt.inputs.assess import Assessment, assess
from prebuilt.inputs.declaration import name_in_tree
from prebuilt.inputs.snapshot import Snapshot
from prebuilt.jobs.console import Console
from prebuilt.jobs.qualification import Disagreement, Trial, stage_receipt
from prebuilt.qualify import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=".", metavar="MODEL", help="its pickle or ONNX file, or a folder with one model"
    )
    parser.add_argument(
        "--samples", metavar="PATH", type=os.path.abspath, help="default: those last used, else synthetic"
    )
    options.add_thresholds(parser)
    parser.add_argument("--against", metavar="BASELINE", help="the released build: a tree, an archive or a pickle")
    parser.add_argument("--baseline-tinygrad", metavar="DIR", type=os.path.abspath, help="if the baseline has none")
    parser.add_argument("--budget-ms", type=options.positive, metavar="MS", help="the step time allowed")
    options.add_on(parser)
    parser.add_argument("--report", metavar="FILE.html", help="write a page of plots, pass or fail")


def run(arguments: argparse.Namespace) -> int:
    console, declaration = Console(), one_model(arguments.model).declaration
    with stage.held(declaration.folder, declaration.name, console.pause) as staged:
        found = assess(declaration, Snapshot(Digests()), runs_here=True)
        record = _usable(found)
        make_job = remote.job_maker(arguments.on)
        job = make_job(declaration, record.recipe, found.package, staged, console, {})
        if gpu := job.absent_gpu():
            raise PrebuiltError(f"{declaration.label} runs only with a {gpu} GPU; add --on ssh://comma@DEVICE")
        demand = dict(record.ours.get("qualification", {"samples": ""}))
        if arguments.samples:
            demand["samples"] = name_in_tree(declaration.root, arguments.samples)
        if thresholds := options.thresholds(arguments):
            demand["thresholds"] = thresholds
        try:
            trial = Trial(job, record, declaration.folder, demand)
            if arguments.against or arguments.budget_ms:
                with contextlib.ExitStack() as stack:
                    baseline = None
                    if arguments.against:
                        old, released = stack.enter_context(
                            baseline_of(arguments.against, record, arguments.baseline_tinygrad)
                        )
                        baseline = (
                            make_job(old.declaration, old.facts.recipe, old.package, staged, console, {}),
                            released,
                        )
                    receipt = trial.pilot(baseline, arguments.budget_ms)
            else:
                receipt = trial.agreement()
        except Disagreement as failure:
            _report(arguments.report, record, failure.receipt)
            raise PrebuiltError(f"{declaration.label}: {failure}") from None
        finally:
            console.finished(declaration.label)
        earlier = found.facts.receipts.get(receipts.PILOT)
        if not (
            receipt["kind"] == receipts.PILOT and pilot.is_rehearsal(receipt) and earlier and not earlier["rehearsal"]
        ):
            staged.install(stage_receipt(record, receipt, demand, staged.out), console.say)
    _report(arguments.report, record, receipt)
    return _show(declaration.label, receipt)


def _show(label: str, receipt: Json) -> int:
    count = receipt["samples"]["count"]
    print(agreement.table(agreement.rows(receipt)))
    if receipt["kind"] == receipts.AGREEMENT:
        print(f"{label}: agrees on {count} {'synthetic ' * receipt['samples']['synthetic']}samples")
        return 0
    outcome = pilot.judge(receipt)
    print("\n  ".join([f"{label}: pilot: {outcome.result}", *outcome.findings()]))
    return int(outcome.result != pilot.PASS)


def _report(path: str | None, record: Record, receipt: Json) -> None:
    if path:
        durable.replace(path, report.page(record.name, receipt).encode(errors="replace"))


def _usable(found: Assessment) -> Record:
    """A pickle is code: it runs only if its digests pass."""
    if not found.record or not (found.verdict.ok or found.verdict.state == verdict.UNQUALIFIED):
        raise PrebuiltError(f"{found.declaration.label} is {found.verdict.summary()}; run scons first")
    return found.record
