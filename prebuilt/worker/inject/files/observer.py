"""Puts the observers of files into this process, and reports its variables and its tinygrad."""

import atexit
import contextlib
import os
import sys
from typing import Any

from prebuilt.errors import Misfit
from prebuilt.install.events import Kind
from prebuilt.internals import devices
from prebuilt.worker.inject.files import databases, importing, listing, native, opening
from prebuilt.worker.inject.files.reporting import handle, harmless_at_exit, is_input, report, unobserved
from prebuilt.worker.settings import SETTINGS

_HANDLERS = opening.HANDLERS | listing.HANDLERS | native.HANDLERS | databases.HANDLERS


def install() -> None:
    if not SETTINGS.root:
        return
    report(Kind.STARTED, *sys.orig_argv)
    is_input(SETTINGS.root)  # cache the installed folders now, before the functions that find them are wrapped
    opening.install()
    listing.install()
    _report_unset_variables()
    sys.meta_path.insert(0, importing.Searches())
    atexit.register(_report_tinygrad)
    sys.addaudithook(harmless_at_exit(_audit))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        handle(_HANDLERS[event], *arguments)


def _report_unset_variables() -> None:
    original = os._Environ.__getitem__

    def look_up(variables: Any, name: Any) -> Any:
        try:
            return original(variables, name)
        except KeyError:
            if name in SETTINGS.withheld:
                handle(report, Kind.UNSET, name)
            raise

    os._Environ.__getitem__ = look_up  # type: ignore[method-assign]


def _report_tinygrad() -> None:
    if not (package := getattr(sys.modules.get("tinygrad"), "__file__", None)):
        return
    with unobserved(), contextlib.suppress(Misfit):  # the pickle still names its device
        report(Kind.TINYGRAD, os.path.realpath(os.path.dirname(package)))
        for name in devices.opened():
            report(Kind.DEVICE, devices.with_renderer(name), devices.chosen())
