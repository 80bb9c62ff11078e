"""Models that a fork's own check script has recorded where the daemons look. That script expects them to stay there."""

import os
import shlex
from collections.abc import Iterator

from prebuilt import kinds
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import flags, tinygrad_tree
from prebuilt.records.record import AnyRecord, LegacyRecord
from prebuilt.tool import actions
from prebuilt.tool.run import Run
from prebuilt.tool.scons import Environment
from prebuilt.tool.takeover.declaring import keywords_for, node_at
from prebuilt.tool.takeover.describing import HostRule
from prebuilt.tool.takeover.settings import ForkSettings
from prebuilt.verify.declarations import COMPILE3, standard_script


def recorded_in_place(run: Run, rules: list[HostRule]) -> Iterator[tuple[str, ModelSpec, str]]:
    """The folder, the outputs and the name of each such model that one of the rules makes."""
    made = {path for rule in rules for path in rule.paths}
    for folder in sorted(set(map(os.path.dirname, made))):
        for record in filter(_stays, run.snapshot.check_file(folder).records()):
            if os.path.join(folder, (spec := ModelSpec.named(record.name)).pickle) in made:
                yield folder, spec, record.name


def _stays(record: AnyRecord) -> bool:
    if isinstance(record, LegacyRecord):
        return True


def _arguments(root: str, line: str) -> list[str]:
    program, *words = shlex.split(line)
    return [os.path.realpath(os.path.join(root, word)) for word in words] if "python" in program else []
