"""Reuse committed tinygrad model pickles when they are fresh; compile and check them otherwise."""

from __future__ import annotations

__version__ = "0.1.0"


def generate(env: object) -> None:
    """The SCons tool: `Environment(tools=['default', prebuilt.generate])`."""
    from prebuilt.tool import setup

    setup.generate(env)


def exists(env: object) -> bool:
    return True
