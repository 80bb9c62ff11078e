"""Names for SCons's objects, which have no types of their own."""

from typing import Any, TypeAlias

Environment: TypeAlias = Any
Node: TypeAlias = Any
Nodes: TypeAlias = Any  # a NodeList
Failure: TypeAlias = Any  # a BuildError
Argument: TypeAlias = Any  # whatever an SConscript passed
