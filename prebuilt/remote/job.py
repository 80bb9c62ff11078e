"""A job that runs on another machine, and whose outputs are checked into the stage here."""

import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prebuilt.core import cache, flags, machine
from prebuilt.core.documents import Json
from prebuilt.core.errors import PrebuiltError, UsageError
from prebuilt.jobs.console import Console
from prebuilt.jobs.job import Job
from prebuilt.remote import pool, ssh
from prebuilt.remote.bundle import Bundle
from prebuilt.remote.conversation import Channel, Conversation
from prebuilt.remote.stores import redacted


def _parse(url: str) -> tuple[urllib.parse.SplitResult, dict[str, str]]:
    try:
        parts = urllib.parse.urlsplit(url)
        settings = dict(urllib.parse.parse_qsl(parts.query))
        is_known = parts.scheme in ("ssh", "dask", "dask+tls") and settings.keys() <= {"python", "cache"}
        if is_known and parts.hostname and parts.port != 0 and not parts.path.strip("/"):
            return parts, settings
    except ValueError:
        pass
    raise UsageError(f"{redacted(url)} is no place to build; write ssh://user@host[:port] or dask://scheduler:port")


def _send(
    url: str,
    kinds: list[str],
    request: Json,
    bundle: Bundle,
    outputs: dict[str, Path],
    console: Console,
    on_message: Callable[[Json], None],
) -> Json:
    parts, settings = _parse(url)

    def talk(channel: Channel) -> Json:
        return Conversation(channel, console.tick, on_message).run(request, bundle, settings.get("cache"), outputs)

    try:
        if parts.scheme == "ssh":
            return ssh.run(parts, settings.get("python"), talk)
        return pool.run(parts, kinds, talk, console.tick, console.say)
    except PrebuiltError as error:
        raise PrebuiltError(f"on {parts.hostname}: {error}") from None


class RemoteJob(Job):
    def __init__(self, url: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.url, self.host_name = url, _parse(url)[0].hostname

    def absent_gpu(self) -> str:
        return ""  # the far side says

    def run(self) -> Json:
        bundle = Bundle()
        outputs = {name: self.stage.out / name for name in self.declaration.outputs}
        if not (result := self._ask("compile", bundle, outputs)):
            return super().run()
        for path in outputs.values():
            self.require_output(path, f"the job on {self.host_name}")
        return dict(result["built"])

    def measure(self, folder: str, prepared: Json, repeats: int, is_baseline: bool) -> Json:
        """The reference outputs were worked out here, so the far side needs no onnxruntime."""
        bundle = Bundle()
        for name in self.declaration.outputs:
            bundle.add("outputs", os.path.join(folder, name))
        for array in prepared["inputs"].values():
            bundle.add("samples", os.path.join(prepared["folder"], array["file"]))
        for array in prepared["reference"]["outputs"].values():
            bundle.add("reference", os.path.join(prepared["reference"]["folder"], array["file"]))
        result = self._ask("measure", bundle, {}, prepared=prepared, repeats=repeats, is_baseline=is_baseline)
        return result or super().measure(folder, prepared, repeats, is_baseline)

    def _ask(self, action: str, bundle: Bundle, outputs: dict[str, Path], **more: object) -> Json | None:
        """None if the job is better done here."""
        assert self.package
        declaration = bundle.add_tree(self.declaration, self.recipe, self.package, inputs=action == "compile")
        request = {"action": action, "declaration": declaration, "recipe": self.recipe, "cpu": machine.cpu(), **more}
        target = flags.target(self.declaration.flags)
        kinds = ["QCOM", "CPU"] if target == flags.IR3 else [target or "CPU"]
        log = Path(cache.writable_folder(), "logs", f"{self.declaration.name}-remote-{os.urandom(4).hex()}.log")
        log.parent.mkdir(exist_ok=True)

        def show(message: Json) -> None:
            if "log" in message:
                with log.open("a", errors="replace") as file:
                    print(message["log"], file=file)
            elif "say" in message:
                self.console.say(message["say"])
            elif "phase" in message:
                self.console.phase(self.name, message["phase"])
            elif "missing" in message:
                count, size = len(message["missing"]), message["bytes"] / 1e6
                self.console.say(f"{self.name}: sending {count} of {len(bundle.paths)} files, {size:.1f} MB")

        self.console.phase(self.name, f"reaching {self.host_name}")
        try:
            result = _send(self.url, kinds, request, bundle, outputs, self.console, show)
        except PrebuiltError as error:
            raise PrebuiltError(f"{error}\nIts log is copied to {log}" if log.exists() else str(error)) from None
        if "declined" in result:
            self.console.say(f"{self.name}: not on {self.host_name}, but here: {result['declined']}")
            return None
        return result


def describe(url: str) -> str:
    found = _send(url, [], {"action": "describe"}, Bundle(), {}, Console(quiet=True), lambda _: None)
    if not found["numpy"]:
        raise PrebuiltError(
            f"{redacted(url)} has Python {found['python']} without numpy; install it, or add ?python=PATH"
        )
    parts = [f"Python {found['python']}", f"numpy {found['numpy']}", found["clang"] or "no clang"]
    parts += [
        f"GPU: {', '.join(found['gpus']) or 'none'}",
        *(f"{n} {kind} slots" for kind, n in found.get("slots", {}).items()),
    ]
    return "; ".join(parts)
