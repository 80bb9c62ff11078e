"""PrebuiltModel and PrebuiltCommand: from an SConscript's arguments to a rule."""

import os
import re
from typing import Any

from SCons.Node.Python import Value

from prebuilt.core import check_file, documents, files, flags, recipe
from prebuilt.core.errors import UsageError
from prebuilt.inputs import tinygrad_tree
from prebuilt.inputs.declaration import Declaration, is_inside, name_in_tree, role_of, tinygrad_settings
from prebuilt.tool import command_line, keywords
from prebuilt.tool.rule import Named, Rule
from prebuilt.tool.run import Run


def model(env: Any, source: Any, **given: Any) -> Any:
    env, values = keywords.resolve(env, given, keywords.MODEL)
    if values["tinygrad"] is False:
        raise UsageError("a model is compiled by tinygrad; take tinygrad=False out")
    node = one_file(env, source)
    name = os.path.splitext(node.name)[0]
    folder = env.Dir(values["out_dir"]) if values["out_dir"] else node.dir
    settings = {
        "compiler": recipe.COMPILER_VERSION,
        "metadata": recipe.EXTRACTOR_VERSION,
        "input_shapes": keywords.shapes(values["input_shapes"]),
        "all_outputs": values["outputs"] == "all",
    }
    if values["compiler"] and (settings["input_shapes"] or settings["all_outputs"]):
        raise UsageError(f"{name}: input_shapes and outputs='all' need the built-in compiler; take compiler= out")
    named = [Named(node, "onnx")]
    for part, keyword in (("compiler", "compiler"), ("metadata", "metadata_script")):
        named += [Named(node, "script", part) for node in files_of(env, values[keyword])]
    for receipt in files_of(env, values["receipt"]):
        settings["checksums"] = name_in_tree(Run.of(env).root, receipt.srcnode().abspath)
    rule = declare(env, values, name, folder, recipe.model_outputs(name), settings, named)
    if values["qualify"] == "agreement":
        rule.ask_for_agreement(values["samples"], values["thresholds"])
    elif given.get("samples") or given.get("thresholds"):
        raise UsageError(f"{name}: samples and thresholds are for qualify='agreement'; add that")
    return rule.nodes


def command(env: Any, target: Any, source: Any, action: Any, **given: Any) -> Any:
    env, values = keywords.resolve(env, given, keywords.COMMAND)
    # By name: a file's node in a VariantDir would be filled with a copy that nothing keeps fresh.
    paths = [getattr(each, "abspath", None) or env.subst(str(each)) for each in env.Flatten(target)]
    targets = [os.path.split(re.sub("^#/?", "#/", path)) for path in paths]
    folders = {env.fs.Dir(folder or os.curdir) for folder, _ in targets}
    outputs = [file.removesuffix(files.MANIFEST) for _, file in targets]
    if len(folders) != 1:
        raise UsageError("PrebuiltCommand needs its targets, one or more, in one folder: the record goes there")
    listed = env.Flatten(source or [])
    sources = files_of(env, [each for each in listed if not isinstance(each, Value)])
    assigned, line = command_line.lift_flags(env, action)
    if assigned:
        values["flags"] = flags.parse(values["flags"]) | assigned
    settings = {
        "in_place": bool(values["in_place"]),
        "values": [command_line.portable(env, str(each)) for each in listed if isinstance(each, Value)],
    }
    name = values["name"] or os.path.splitext(outputs[0])[0]
    named = [Named(node, role_of(node.name)) for node in sources]
    rule = declare(env, values, name, folders.pop(), outputs, settings, named)
    rule.command = line
    return rule.nodes


def one_file(env: Any, source: Any) -> Any:
    if len(nodes := files_of(env, source)) != 1:
        raise UsageError(f"this builder takes one ONNX file, not {len(nodes)}; call it once for each")
    return nodes[0]


def files_of(env: Any, given: Any) -> list[Any]:
    """A chunk manifest stands for its whole file."""
    nodes = []
    for node in env.arg2nodes(given or [], env.fs.Entry):
        if not hasattr(node, "dir") or node.srcnode().isdir():
            raise UsageError(f"{node} is not a file; list the files, with Glob if need be")
        nodes.append(node.dir.File(node.name.removesuffix(files.MANIFEST)))
    return nodes


def declare(
    env: Any,
    values: dict[str, Any],
    name: str,
    folder: Any,
    outputs: list[str],
    settings: dict[str, Any],
    named: list[Named],
) -> Rule:
    run = Run.of(env)
    if not all(map(documents.is_file_name, [name, *outputs])) or check_file.NAME in outputs:
        raise UsageError(f"{name!r} cannot name a record, nor {check_file.NAME} an output; choose another name")
    merged, spelling = flags.resolve(values["profile"], values["flags"])
    if values["work_groups"]:
        if flags.target(merged) != flags.IR3:
            raise UsageError(f"{name}: work_groups is for profile='qcom-ir3'; take it out")
        named += [Named(node, "source", "work_groups") for node in files_of(env, values["work_groups"])]
    settings = recipe.without_defaults(
        settings
        | {
            "outputs": outputs,
            "flags": merged,
            "ignore_imports": keywords.module_names(values["ignore_imports"]),
        }
    )
    python_path = _python_path(env, run.root)
    tinygrad = None
    if values["tinygrad"] is not False:
        tinygrad = _tinygrad_folder(env, values["tinygrad"], run.root, python_path)
        scope = "tree" if values["tinygrad_scope"] == "tree" else None
        if scope and not tinygrad:
            raise UsageError(f"{name}: tinygrad_scope='tree' needs a checkout; name one with tinygrad=")
        settings["tinygrad"] = tinygrad_settings(run.root, tinygrad, scope)
    in_tree = tuple(filter(is_inside, (os.path.relpath(path, run.root) for path in python_path)))
    real_folder = os.path.realpath(folder.srcnode().abspath)
    declaration = Declaration(
        name, run.root, real_folder, settings, {}, spelling, in_tree, tinygrad, bool(values["chunk"])
    )
    return Rule(run, env, declaration, folder, named)


def _python_path(env: Any, root: str) -> list[str]:
    entries = env.Flatten(env["ENV"].get("PYTHONPATH", []))
    folders = [path for entry in entries for path in str(getattr(entry, "abspath", entry)).split(os.pathsep)]
    return list(dict.fromkeys(os.path.realpath(os.path.join(root, path)) for path in folders if path))


def _tinygrad_folder(env: Any, given: Any, root: str, python_path: list[str]) -> str | None:
    checkout = os.path.join(root, tinygrad_tree.CHECKOUT)
    if given and given is not True:
        folder = env.Dir(given).srcnode().abspath
    elif os.path.isdir(checkout):
        return checkout
    elif package := tinygrad_tree.on_path(python_path):
        folder = os.path.dirname(os.path.realpath(package))
    else:
        return None
    name = os.path.relpath(folder, env.Dir("#").abspath)
    return os.path.normpath(os.path.join(root, name)) if is_inside(name) else str(folder)
