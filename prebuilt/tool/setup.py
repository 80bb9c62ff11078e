"""Adds the builders, variables, options and aliases to an Environment."""

import functools
from collections.abc import Callable
from typing import Any

from SCons.Errors import UserError

from prebuilt.core.errors import PrebuiltError
from prebuilt.tool import builders, keywords
from prebuilt.tool.run import Run


def generate(env: Any) -> None:
    Run.of(env)
    env.SetDefault(**{keywords.variable(name): default for name, default in keywords.DEFAULTS.items()})
    env.AddMethod(_reporting(builders.model), "PrebuiltModel")
    env.AddMethod(_reporting(builders.command), "PrebuiltCommand")
    env.AddMethod(_reporting(_release), "PrebuiltRelease")


def _release(env: Any, target: Any, source: Any, **given: Any) -> Any:
    from prebuilt.tool.release import release

    return release(env, target, source, **given)


def _reporting(builder: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(builder)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return builder(*args, **kwargs)
        except PrebuiltError as error:
            raise UserError(f"prebuilt: {error}") from None

    return call
