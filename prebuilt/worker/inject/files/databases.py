"""The databases that a script opens with sqlite3, whose native code reads them."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from prebuilt.install.events import Kind
from prebuilt.worker.inject.files.opening import on_open
from prebuilt.worker.inject.files.reporting import handle, harmless_at_exit, module_of, report

_ATTACH, _ALLOWED = 24, 0  # SQLite's own numbers


def _on_database(database: Any) -> None:
    path, flags = os.fsdecode(database), os.O_RDWR | os.O_CREAT
    if path.startswith("file:"):
        from urllib.parse import parse_qs, unquote, urlsplit

        address = urlsplit(path)
        mode = parse_qs(address.query).get("mode", ["rwc"])[-1]
        path, flags = "" if mode == "memory" else unquote(address.path), flags if mode == "rwc" else os.O_RDONLY
    if path not in ("", ":memory:"):
        on_open(path, flags)


HANDLERS: dict[str, Callable[..., None]] = {"sqlite3.connect": _on_database}


def watch_attachments() -> None:
    """Wrap sqlite3's connect as it is imported, since SQL's ATTACH raises no audit event."""
    try:
        import _sqlite3
    except ImportError:
        return
    original, observe = _sqlite3.connect, harmless_at_exit(functools.partial(handle, _on_attachment))

    def authorize(action: int, database: str | None, *_: Any) -> int:
        if action == _ATTACH:
            observe(database)
        return _ALLOWED

    @functools.wraps(original)
    def connect(*arguments: Any, **options: Any) -> Any:
        connection = original(*arguments, **options)
        if not module_of(sys._getframe(1)).startswith("tinygrad."):
            connection.set_authorizer(authorize)
        return connection

    _sqlite3.connect = connect


def _on_attachment(database: str | None) -> None:
    if database is None:  # it is a parameter, or an expression
        report(Kind.UNSEEN, "sqlite3")
    else:
        _on_database(database)
