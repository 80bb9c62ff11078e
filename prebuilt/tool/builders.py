"""PrebuiltModel and PrebuiltCommand: from an SConscript's arguments to a rule."""

import os
import re
from collections.abc import Callable

from SCons.Node.Python import Value

from prebuilt.errors import UsageError
from prebuilt.kinds import Spec
from prebuilt.kinds.command import CommandSpec
from prebuilt.kinds.model import ModelSpec
from prebuilt.records import check_file, flags, recipe
from prebuilt.records.recipe import Recipe, Role
from prebuilt.records.record import Qualification
from prebuilt.scan import tinygrad_tree
from prebuilt.scan.declaration import Declaration, is_inside, name_in_tree, role_of, tinygrad_settings
from prebuilt.storage import files, typed
from prebuilt.tool import command_line, keywords
from prebuilt.tool.keywords import Values
from prebuilt.tool.rule import Asked, Named, Rule
from prebuilt.tool.run import Run
from prebuilt.tool.scons import Argument, Environment, Node, Nodes


def model(env: Environment, source: Argument, **given: Argument) -> Nodes:
    env, values = keywords.resolve(env, given, keywords.MODEL)
    if values["tinygrad"] is False:
        raise UsageError("a model is compiled by tinygrad", "take tinygrad=False out")
    root, node = Run.of(env).root, one_file(env, source)
    name = os.path.splitext(node.name)[0]
    shapes, all_outputs = keywords.shapes(values["input_shapes"]), values["outputs"] == "all"
    if values["compiler"] and (shapes or all_outputs):
        raise UsageError(f"{name}: input_shapes and outputs='all' need the built-in compiler", "take compiler= out")
    compilers, extractors = (
        [Named(each, Role.SCRIPT) for each in files_of(env, values[keyword])]
        for keyword in ("compiler", "metadata_script")
    )

    def make_spec() -> ModelSpec:
        compiler, extractor = (scripts[-1].name(root) if scripts else None for scripts in (compilers, extractors))
        return ModelSpec.named(name, compiler, extractor)._replace(input_shapes=shapes, all_outputs=all_outputs)

    settings = Recipe(outputs=ModelSpec.named(name).outputs)
    for checksums in files_of(env, values["receipt"]):
        settings["checksums"] = name_in_tree(root, checksums.srcnode().abspath)
    folder = env.Dir(values["out_dir"]) if values["out_dir"] else node.dir
    asked = _ask(env, values, name, folder, settings, make_spec, [Named(node, Role.ONNX), *compilers, *extractors])
    declaration = asked.declaration._replace(spelling=flags.resolve(values["profile"], values["flags"])[1])
    return Rule(env, _with_qualification(env, values, given, asked._replace(declaration=declaration))).nodes


def command(env: Environment, target: Argument, source: Argument, action: Argument, **given: Argument) -> Nodes:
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
    named = [Named(node, role_of(node.name)) for node in sources]
    texts = tuple(command_line.portable(env, str(each)) for each in listed if isinstance(each, Value))
    assigned, line = command_line.lift_flags(env, action)
    if assigned:
        values["flags"] = flags.parse(values["flags"]) | assigned

    def make_spec() -> CommandSpec:
        expanded = command_line.expand(env, line, outputs, [each.actual() for each in named])
        return CommandSpec(outputs, expanded, bool(values["in_place"]), texts)

    name = values["name"] or os.path.splitext(outputs[0])[0]
    asked = _ask(env, values, name, folders.pop(), Recipe(outputs=outputs), make_spec, named)
    values["qualify"] = given.get("qualify")  # PREBUILT_QUALIFY is for models: most commands run none
    return Rule(env, _with_qualification(env, values, given, asked)).nodes


def one_file(env: Environment, source: Argument) -> Node:
    if len(nodes := files_of(env, source)) != 1:
        raise UsageError(f"this builder takes one ONNX file, not {len(nodes)}", "call it once for each")
    return nodes[0]


def files_of(env: Environment, given: Argument) -> list[Node]:
    """A chunk manifest stands for its whole file."""
    nodes = []
    for node in env.arg2nodes(given or [], env.fs.Entry):
        if not hasattr(node, "dir") or node.srcnode().isdir():
            raise UsageError(f"{node} is not a file", "list the files, with Glob if need be")
        nodes.append(node.dir.File(node.name.removesuffix(files.MANIFEST)))
    return nodes


def _ask(
    env: Environment,
    values: Values,
    name: str,
    folder: Node,
    settings: Recipe,
    make_spec: Callable[[], Spec],
    named: list[Named],
) -> Asked:
    """With the keywords that both builders take."""
    root, outputs = Run.of(env).root, settings["outputs"]
    if not all(map(typed.is_file_name, [name, *outputs])) or check_file.NAME in outputs:
        raise UsageError(f"{name!r} cannot name a record, nor {check_file.NAME} an output", "choose another name")
    merged, _ = flags.resolve(values["profile"], values["flags"])
    tables = [Named(node, Role.SOURCE) for node in files_of(env, values["work_groups"])]
    if tables and flags.target(merged) != flags.IR3:
        raise UsageError(f"{name}: work_groups is for profile='qcom-ir3'", "take it out")
    ignored = keywords.module_names(values["ignore_imports"])
    settings = recipe.without_options_off(settings | {"flags": merged, "ignore_imports": ignored})
    python_path, tinygrad = _python_path(env, root), None
    if values["tinygrad"] is not False:
        tinygrad = _tinygrad_folder(env, values["tinygrad"], root, python_path)
        scope = "tree" if values["tinygrad_scope"] == "tree" else None
        if scope and not tinygrad:
            raise UsageError(f"{name}: tinygrad_scope='tree' needs a checkout", "name one with tinygrad=")
        settings["tinygrad"] = tinygrad_settings(root, tinygrad, scope)
    declaration = Declaration(
        name,
        root,
        os.path.realpath(folder.srcnode().abspath),
        settings,
        import_path=tuple(filter(is_inside, (os.path.relpath(path, root) for path in python_path))),
        tinygrad=tinygrad,
        chunk=bool(values["chunk"]),
    )
    return Asked(declaration, make_spec, folder, [*named, *tables], work_groups=tables[-1] if tables else None)


def _with_qualification(env: Environment, values: Values, given: Values, asked: Asked) -> Asked:
    declaration = asked.declaration
    if values["qualify"] != "agreement":
        if given.get("samples") or given.get("thresholds"):
            raise UsageError(f"{declaration.name}: samples and thresholds are for qualify='agreement'", "add that")
        return asked
    from prebuilt.qualify.agreement import check_thresholds

    samples = env.arg2nodes(values["samples"] or [], env.fs.Entry)
    name = name_in_tree(declaration.root, samples[0].srcnode().abspath) if samples else ""
    qualification = Qualification(name, check_thresholds(values["thresholds"] or {}))
    return asked._replace(declaration=declaration._replace(qualification=qualification), samples=samples)


def _python_path(env: Environment, root: str) -> list[str]:
    entries = env.Flatten(env["ENV"].get("PYTHONPATH", []))
    folders = [path for entry in entries for path in str(getattr(entry, "abspath", entry)).split(os.pathsep)]
    return list(dict.fromkeys(os.path.realpath(os.path.join(root, path)) for path in folders if path))


def _tinygrad_folder(env: Environment, given: Argument, root: str, python_path: list[str]) -> str | None:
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
