"""Tells the parent what a task is doing. On stderr, since a fork's command may use its script's output."""

import sys

from prebuilt.protocol import NOTICE, PHASE


def phase(text: str) -> None:
    print(f"{PHASE}{text}", file=sys.__stderr__, flush=True)


def detail(text: str) -> None:
    """Progress within the present phase."""
    print(f"{PHASE}: {text}", file=sys.__stderr__, flush=True)


def notice(text: str) -> None:
    print(f"{NOTICE}{text}", file=sys.__stderr__, flush=True)
