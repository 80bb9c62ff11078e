"""Tells the parent what a task is doing."""

from prebuilt.protocol import NOTICE, PHASE


def phase(text: str) -> None:
    print(f"{PHASE}{text}", flush=True)


def detail(text: str) -> None:
    """Progress within the present phase."""
    print(f"{PHASE}: {text}", flush=True)


def notice(text: str) -> None:
    print(f"{NOTICE}{text}", flush=True)
