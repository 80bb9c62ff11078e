"""PrebuiltQuantize and PrebuiltAIHub."""

import functools
import os
from collections.abc import Callable

from prebuilt.inputs.declaration import name_in_tree
from prebuilt.kinds import aihub as aihub_kind
from prebuilt.kinds import quantize as quantize_kind
from prebuilt.kinds.aihub_settings import Plan
from prebuilt.kinds.derived import Derived, Keywords
from prebuilt.records.recipe import Role
from prebuilt.storage.chunking import chunkable
from prebuilt.tool import keywords
from prebuilt.tool.asked import Asked, Named
from prebuilt.tool.asking import one_file
from prebuilt.tool.rule import Rule
from prebuilt.tool.run import Run
from prebuilt.tool.scons import Argument, Environment, Nodes


def quantize(env: Environment, source: Argument, **given: Argument) -> Nodes:
    env, values = keywords.resolve(env, given, keywords.QUANTIZE)
    return _declare(env, source, values, quantize_kind.from_keywords)


def aihub(env: Environment, source: Argument, **given: Argument) -> Nodes:
    env, values = keywords.resolve(env, given, keywords.AIHUB)
    timeout = keywords.positive("timeout", values["timeout"])
    plan = Plan(timeout, values["aihub_python"], again=Run.of(env).option("mode") == "force")
    return _declare(env, source, values, functools.partial(aihub_kind.from_keywords, plan=plan))


def _declare(
    env: Environment, source: Argument, values: keywords.Values, read: Callable[[str, Keywords], Derived]
) -> Nodes:
    node, root = one_file(env, source), Run.of(env).root
    sets = {part: env.arg2nodes(values[part], env.fs.Entry)[0] for part in ("calibration", "samples") if values[part]}
    names = {part: name_in_tree(root, each.srcnode().abspath) for part, each in sets.items()}
    derived = read(os.path.splitext(node.name)[0], values | names)
    folder = env.Dir(values["out_dir"]) if values["out_dir"] else node.dir
    declaration = derived.declaration(root, folder.srcnode().abspath)
    if values.get("chunk"):
        declaration = declaration._replace(chunked=chunkable(declaration.outputs))
    return Rule(env, Asked(declaration, lambda: derived.spec, folder, [Named(node, Role.ONNX)], [*sets.values()])).nodes
