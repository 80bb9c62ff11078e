"""The builds that the emulator left for a device. Each fails without stopping the rest, and scons ends with a list."""

import atexit

import SCons.Script

from prebuilt.tool.run import Run
from prebuilt.verify import cures


class LeftForDevice:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.reasons: dict[str, str] = {}
        atexit.register(self._list)

    def add(self, label: str, reason: str) -> None:
        self.reasons[label] = reason
        SCons.Script.Main.OptionsParser.values.keep_going = True  # as -k does, which SetOption cannot set

    def _list(self) -> None:
        if self.reasons:
            count = len(self.reasons)
            heading = "1 build still needs a device:" if count == 1 else f"{count} builds still need a device:"
            rows = [f"  {label}: {reason}" for label, reason in sorted(self.reasons.items())]
            if skipped := sorted(rule.intended.label for rule in self.run.rules.values() if rule.was_skipped):
                rows.append(f"not tried, because a build that they need was not made: {', '.join(skipped)}")
            self.run.console.warn("\n".join([heading, *rows, cures.on_a_device(self.run.command)]))
