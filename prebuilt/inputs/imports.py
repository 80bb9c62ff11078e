"""The files that a Python script imports from the tree, found without running it."""

import os
from collections.abc import Iterable, Iterator

from prebuilt.storage.digests import Digests


def _imported_names(paths: list[str]) -> list[str]:
    """Dotted names, relative ones with their leading dots. `from a import b` may mean the module a.b."""
    import ast
    import warnings

    try:
        with open(paths[0], "rb") as file, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read())
    except (SyntaxError, ValueError, RecursionError):
        return []  # the file is still hashed, and Python reports the error if it is run
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            names += [module + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function in ("import_module", "__import__") and isinstance(node.args[0].value, str):
                names.append(node.args[0].value)
    return sorted(set(names))


def resolve(parts: list[str], folders: list[str]) -> Iterator[tuple[str, int]]:
    """The files that an import runs, by Python's rules, each with how many `parts` name its package."""
    for depth, part in enumerate(parts):
        namespace = []
        for folder in folders:
            base = os.path.join(folder, part)
            if os.path.isfile(init := os.path.join(base, "__init__.py")):
                yield init, depth + 1
                folders = [base]
                break
            if os.path.isfile(f"{base}.py"):
                yield f"{base}.py", depth
                return
            if os.path.isdir(base):
                namespace.append(base)
        else:
            folders = namespace


def closure(script: str, import_path: list[str], ignored: Iterable[str], digests: Digests) -> dict[str, str]:
    """The real path of all that the script imports, by the path that reaches it.

    `ignored` names modules, with what is under them.
    """
    cut = tuple(f"{name}." for name in ignored)
    folders = [os.path.dirname(os.path.realpath(script)), *import_path]
    seen, resolved = {os.path.realpath(script)}, set()
    reached: dict[str, str] = {}
    queue: list[tuple[str, list[str]]] = [(script, [])]
    while queue:
        path, package = queue.pop()
        for name in digests.remember("imports", [path], _imported_names):
            parts, search, outer = name.lstrip(".").split("."), folders, []
            if level := len(name) - len(name.lstrip(".")):
                search = [os.path.normpath(os.path.join(os.path.dirname(path), *[".."] * (level - 1)))]
                outer = package[: max(0, len(package) - level + 1)]
            if ".".join([*outer, *parts, ""]).startswith(cut) or (name, search[0]) in resolved:
                continue
            resolved.add((name, search[0]))
            for module, depth in resolve(parts, search):
                if module not in reached:
                    reached[module] = os.path.realpath(module)
                if (real := reached[module]) not in seen:
                    seen.add(real)
                    queue.append((module, outer + parts[:depth]))
    return reached
