"""Makes an OnnxRunner let go of what it keeps from earlier calls."""

from collections.abc import Iterator
from typing import Any


def forget_constants(runner: Any) -> None:
    """It remembers an axis or an offset from its first call, and so would freeze an input just as the JIT has."""
    for each in _with_branches(runner):
        remembered = getattr(each, "_python_const_cache", {})
        for name in remembered.keys() - getattr(each, "const_names", set()):
            del remembered[name]


def forget_results(runner: Any) -> None:
    """Before 0.13, a JIT that is loaded while its original's result still lives returns that, whatever it computes."""
    computed = {name for each in _with_branches(runner) for node in each.graph_nodes for name in node.outputs}
    for each in _with_branches(runner):
        for name in computed.union(runner.graph_inputs) - {""}:
            each.graph_values.pop(name, None)


def _with_branches(runner: Any) -> Iterator[Any]:
    """Each branch of an If is a runner too."""
    yield runner
    for node in runner.graph_nodes:
        for option in node.opts.values():
            if hasattr(option, "graph_nodes"):
                yield from _with_branches(option)
