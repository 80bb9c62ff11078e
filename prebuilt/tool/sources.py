"""A command's sources, as paths: a fork lists every file of tinygrad, and a node for each would slow every build."""

import os

from prebuilt.errors import UsageError
from prebuilt.storage import files
from prebuilt.tool import nodes
from prebuilt.tool.run import Run
from prebuilt.tool.scons import Argument, Environment, Node


def paths_of(env: Environment, listed: list[Argument]) -> list[str]:
    """The sources' absolute paths, in order. A manifest stands for its whole file."""
    top, paths = env.fs.Top.abspath, []
    for each in listed:
        if isinstance(each, str) and each.startswith("#") and "$" not in each:
            paths.append(os.path.normpath(os.path.join(top, each[1:].lstrip(os.sep))))
            continue
        for node in env.arg2nodes(each or [], env.fs.Entry):
            if not hasattr(node, "dir"):
                raise UsageError(f"{node} is not a file", "list the files, with Glob if need be")
            paths.append(node.abspath)
    return [path.removesuffix(files.MANIFEST) for path in paths]


def nodes_of(env: Environment, paths: list[str]) -> list[Node]:
    return [env.fs.Entry(path) for path in paths]


def as_substituted(env: Environment, paths: list[str]) -> list[Node]:
    return [nodes.actual(node) for node in nodes_of(env, paths)]


def whole_files(paths: list[str]) -> list[str]:
    """Drop the chunks of a file that is itself listed, since its digest covers their joined bytes."""
    listed = set(paths)
    return [path for path in paths if (whole := files.whole_name(path)) == path or whole not in listed]


def without_checkout(env: Environment, paths: list[str], checkout: str | None) -> list[str]:
    """Drop tinygrad's files if the whole checkout is listed.

    Its package, and a script that the command names, count anyway.
    """
    if not checkout:
        return paths
    as_listed = os.path.normpath(os.path.join(env.fs.Top.abspath, os.path.relpath(checkout, Run.of(env).root)))
    prefixes = (checkout + os.sep, as_listed + os.sep)
    if not any(f"{prefix}tinygrad/__init__.py" in paths for prefix in prefixes):
        return paths
    return [path for path in paths if not (path + os.sep).startswith(prefixes)]
