"""What site_scons/site_init.py calls, so that neither the SConstruct nor any SConscript has to change."""

import os
import sys
from collections.abc import Mapping

import SCons.Script
from SCons.Errors import UserError
from SCons.Script.SConscript import global_exports

from prebuilt.errors import PrebuiltError, explain
from prebuilt.tool import setup
from prebuilt.tool.run import Run
from prebuilt.tool.scons import Argument, Environment
from prebuilt.tool.takeover import finding

_read_plainly = SCons.Script.Environment.SConscript


def install() -> None:
    SCons.Script.AddMethod(SCons.Script.Environment, _sconscript, "SConscript")


def _sconscript(env: Environment, *arguments: Argument, **keywords: Argument) -> Argument:
    Run.of(env)  # registers our options, even if no rule is taken
    exports = _exported(env, [*arguments[1:], keywords.pop("exports", [])])
    scripts = env.Flatten(arguments[:1])
    if not arguments:
        name = keywords.pop("name", "SConscript")
        scripts = [os.path.join(str(folder), name) for folder in env.Flatten(keywords.pop("dirs", []))]
    is_nested = "Command" in vars(SCons.Script.Environment)  # then its rules count as the outer file's
    if is_nested or not scripts or keywords.get("variant_dir"):
        return _read_plainly(env, scripts, exports=exports, **keywords)
    results = tuple(_read(env, script, exports, keywords) for script in scripts)
    return results[0] if len(results) == 1 else results


def _read(env: Environment, script: Argument, exports: dict[str, Argument], keywords: dict[str, Argument]) -> Argument:
    def read(more: dict[str, Argument]) -> Argument:
        return _read_plainly(env, script, exports=exports | more, **keywords)

    path = env.File(script).abspath
    if not finding.is_to_take_over(text := finding.text_of(path)):
        return read({})
    from prebuilt.tool.takeover.reading import Takeover

    ours = (global_exports | exports).get("env", env).Clone()
    setup.generate(ours)
    try:
        return Takeover(ours, path, text).read(read)
    except (PrebuiltError, OSError) as error:
        raise UserError(f"prebuilt: {explain(error)}") from None


def _exported(env: Environment, listed: list[Argument]) -> dict[str, Argument]:
    """Resolve exported names in our caller's frame. SCons would look in its own caller, which is now this module."""
    caller = sys._getframe(2)
    while caller.f_back and caller.f_globals.get("__name__") == _read_plainly.__module__:
        caller = caller.f_back
    visible = {**caller.f_globals, **caller.f_locals}
    exports: dict[str, Argument] = {}
    for each in env.Flatten(listed):
        if isinstance(each, Mapping):
            exports |= each
            continue
        for name in each.split():
            if name not in visible:
                raise UserError(f"Export of non-existent variable {name!r}")
            exports[name] = visible[name]
    return exports
