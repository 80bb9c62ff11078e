"""What carries over from the SConscript that is being replaced: its flags, and its rules for other things."""

import ast
import re
from typing import NamedTuple

from prebuilt.records import flags
from prebuilt.workstation.init.source import Source, names_bound_by

UNKNOWN = "{?}"  # in a string, a value that only running the SConscript would give
OTHER_RULES = "# The rest builds no model."
_OF_MODELS = re.compile(r"\.onnx|\.pkl|tinygrad|DEV=|Prebuilt")
_NATIVE_BUILDER = re.compile(r"(Library|Program|Object|SConscript)\(")
_COMMAND = re.compile(r"\b(Command|Install|Alias)\(")
_LEADING_FLAGS = re.compile(r"\s*(?:[A-Z][A-Z0-9_]*=\S+(?:\s+|$))+")
_NOT_FOR_THE_COMPILER = ("HOME", "PYTHONPATH", "PATH", "DEBUG")


class Text(NamedTuple):
    value: str
    is_for_mac: bool


class Strings(ast.NodeVisitor):
    """Every string in order, with f-strings filled in from the plain assignments before them."""

    def __init__(self, source: Source) -> None:
        self.found: list[Text] = []
        self._values: dict[str, str] = {}
        self._is_for_mac = False
        self.visit(source.module)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for name in names_bound_by(node):
            self._values[name] = str(node.value.value) if isinstance(node.value, ast.Constant) else UNKNOWN

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self.found.append(Text(node.value, self._is_for_mac))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        self.found.append(Text("".join(map(self._filled, node.values)), self._is_for_mac))

    def visit_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            self._branch(key, [value], [])

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self._branch(node.test, [node.body], [node.orelse])

    def visit_If(self, node: ast.If) -> None:
        self._branch(node.test, [*node.body], [*node.orelse])

    def _branch(self, test: ast.expr | None, taken: list[ast.AST], otherwise: list[ast.AST]) -> None:
        condition, outer = ast.unparse(test).lower() if test else "", self._is_for_mac
        for nodes, is_taken in ((taken, True), (otherwise, False)):
            self._is_for_mac = outer or ("darwin" in condition and is_taken != ("!=" in condition))
            for node in nodes:
                self.visit(node)
        self._is_for_mac = outer

    def _filled(self, part: ast.expr) -> str:
        if isinstance(part, ast.FormattedValue):
            return self._values.get(ast.unparse(part.value), UNKNOWN)
        return str(ast.literal_eval(part))


class FlagSets(NamedTuple):
    """Each is empty where the SConscript has none."""

    device: flags.Flags
    pc: flags.Flags
    mac: flags.Flags
    usb: flags.Flags
    model_image: str  # an IMAGE that stands apart, for the device's models and not its warps
    unused: list[str]


def flag_sets(source: Source) -> FlagSets:
    chosen: dict[str, flags.Flags] = {}
    model_image, unused = "", []
    for text in Strings(source).found:
        leading = _LEADING_FLAGS.match(text.value)
        pairs = (word.split("=", 1) for word in leading[0].split()) if leading else ()
        found = {name: value for name, value in pairs if name not in _NOT_FOR_THE_COMPILER}
        machine = _machine_of(found, text.is_for_mac)
        unknown = {name: value for name, value in found.items() if UNKNOWN in value and name != "WARP_DEV"}
        if found.keys() == {"IMAGE"} and not unknown:
            model_image = max(model_image, found["IMAGE"])
        elif machine and not unknown and machine not in chosen:
            chosen[machine] = found
        elif found and found not in chosen.values():
            unused.append(flags.spell(found))
    device, pc, mac, usb = (chosen.get(machine, {}) for machine in ("device", "pc", "mac", "usb"))
    return FlagSets(device, pc, mac, usb, model_image, list(dict.fromkeys(unused)))


def _machine_of(found: flags.Flags, is_for_mac: bool) -> str:
    device = flags.target(found).partition(":")[0]
    if is_for_mac and device in ("CPU", "METAL"):
        return "mac"
    return {"QCOM": "device", "CPU": "pc", "AMD": "usb"}.get(device, "")


def options_after(source: Source, script: str) -> str | None:
    """The options that end the command which runs a script, if they are written out."""
    for text in Strings(source).found:
        _, named, rest = text.value.partition(script)
        _, dashes, options = rest.partition(" --")
        if named and dashes and UNKNOWN not in options:
            return f"--{options}".strip()
    return None


class OtherRules(NamedTuple):
    text: str  # empty if the SConscript builds nothing but models
    lost_lines: list[int]  # where a statement is for native code and for models too


def other_rules(source: Source) -> OtherRules:
    """The statements that neither speak of models nor use a name from one that does."""
    _, marker, rest = source.text.partition(OTHER_RULES)
    if marker:
        return OtherRules(rest.partition("Return()")[2].strip("\n"), [])
    lines, of_models = source.text.split("\n"), set[str]()
    kept, lost, start = [], [], 0
    for statement in source.module.body:
        code = ast.unparse(statement)
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} - names_bound_by(statement)
        if not _OF_MODELS.search(code) and not used & of_models:
            kept += lines[start : statement.end_lineno]  # with the comments above it
        else:
            of_models |= names_bound_by(statement)
            lost += [statement.lineno] if _NATIVE_BUILDER.search(code) else []
        start = statement.end_lineno or start
    text = "\n".join(kept).strip("\n")
    return OtherRules(text if _NATIVE_BUILDER.search(text) or _COMMAND.search(text) else "", lost)
