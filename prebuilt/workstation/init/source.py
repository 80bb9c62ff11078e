"""Facts about one of the host's Python files. It is parsed, and never run."""

import ast
import io
import tokenize
from pathlib import Path

from prebuilt.errors import UsageError


class Source:
    """An absent file reads as an empty one."""

    def __init__(self, path: Path) -> None:
        self.path, self.exists = path, path.is_file()
        data = path.read_bytes() if self.exists else b""
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            self.text = data.decode(encoding).replace("\r\n", "\n")
            self.module = ast.parse(self.text)
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{path} cannot be read as Python: {error}", "mend it, and run init again") from None

    def top_level_names(self) -> set[str]:
        return {name for statement in self.module.body for name in names_bound_by(statement)}

    def literal(self, name: str) -> object:
        """What the file assigns to a name, if that is written out."""
        for node in self.module.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                try:
                    return ast.literal_eval(node.value)
                except (ValueError, TypeError):
                    return None
        return None

    def imports(self) -> dict[str, str]:
        """The module that each name comes from."""
        statements = (node for node in ast.walk(self.module) if isinstance(node, ast.ImportFrom))
        return {alias.name: node.module or "" for node in statements for alias in node.names}

    def options(self) -> dict[str, bool]:
        """Its argparse options, in order, and whether each is required."""
        found: dict[str, bool] = {}
        for node in ast.walk(self.module):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
                names = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
                is_required = "required=True" in map(ast.unparse, node.keywords)
                found |= {name: is_required for name in names if name.startswith("--")}
        return found


def names_bound_by(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in names_bound_by(child)}
