"""Say what is in a pickle.

It is unpickled in a child process, which runs its code: inspect only what you trust.
"""

import argparse
import json
import os
from collections.abc import Iterator

from prebuilt.cli import options
from prebuilt.core import check_file, digests, documents, durable, files, flags, verdict
from prebuilt.core.documents import Json
from prebuilt.core.errors import UsageError
from prebuilt.inputs.declaration import from_record
from prebuilt.jobs import load_check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pickle", metavar="PICKLE")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--disassemble", metavar="KERNEL", help="print one kernel, by number or name")
    parser.add_argument("--work-groups", metavar="FILE", help="write its work-group sizes, for work_groups=")
    options.add_tinygrad(parser)


def run(arguments: argparse.Namespace) -> int:
    path = files.whole_name(os.path.abspath(arguments.pickle))
    if not files.exists(path):
        raise UsageError(f"{arguments.pickle} is not a file; name a pickle or its chunk manifest")
    folder, name = os.path.split(path)
    digest = digests.of_bytes(files.parts(path))
    record = next((r for r in check_file.in_folder(folder).records() if r.outputs.get(name) == digest), None)
    recorded = from_record(folder, record) if record and record.ours else None
    package = options.tinygrad_near(folder, arguments.tinygrad or (recorded and recorded.tinygrad))
    with load_check.child_to_load(path, recorded.flags if recorded else {}, package) as child:
        if arguments.disassemble:
            print(child.task(f"reading {name}", "inspection.disassemble", path=path, kernel=arguments.disassemble))
            return 0
        report = child.task(f"reading {name}", "inspection.describe", path=path)
        is_ir3 = child.environment.target == flags.IR3
    table = report.pop("work_groups")
    if arguments.work_groups:
        durable.replace(arguments.work_groups, documents.render(table))
    ran_on = record.built.get("ran_on") if record else None
    notes = [verdict.CROSS_BUILT] if ran_on == "cpu twins" else [_UNKNOWN_IR3] if is_ir3 and not ran_on else []
    report = {"file": name, "size": files.size(path), "sha256": digest, **report, "notes": notes}
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return 0


_UNKNOWN_IR3 = "it needs DEV=QCOM:IR3 and tinymesa on the device; no record says that it has run on an Adreno GPU"


def _lines(report: Json) -> Iterator[str]:
    yield f"{report['file']}: {report['size']:,} bytes"
    if report["value"]:
        yield f"  {report['value']}"
    for place, jit in report["jits"].items():
        sizes = jit["bytes"]
        yield from [place] if place else []
        yield f"  device   {jit['device']}, renderer {jit['renderer']}"
        for kind in ("input", "output"):
            for name, tensor in jit[f"{kind}s"].items():
                shape = tuple(tensor["shape"]) if tensor["shape"] is not None else "(flat)"
                where = f" on {tensor['device']}" if "device" in tensor else ""
                yield f"  {kind:<8} {name}: {tensor['dtype']} {shape}{where}"
        yield f"  kernels  {jit['kernels']}, of which {jit['image_kernels']} use images; batches: {len(jit['batches'])}"
        yield f"  weights  {sizes['weights']:,} bytes"
        yield f"  scratch  {sizes['scratch']:,} bytes, of which {sizes['scratch_saved']:,} are in the file"
        yield f"  code     {sizes['code']:,} bytes"
    yield from report["notes"]
