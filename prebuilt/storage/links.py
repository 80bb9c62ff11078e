"""The links that PrebuiltSelect puts where the daemons look. They hold no bytes, so none can be lost with them."""

import os
from collections.abc import Collection

from prebuilt.storage import files


def followed(path: str) -> str:
    """The file that is selected at this path, whole or in chunks; where none is, the path itself."""
    link = next((each for each in (path + files.MANIFEST, path) if os.path.islink(each)), None)
    if not link:
        return path
    folder = os.path.dirname(os.path.join(os.path.realpath(os.path.dirname(link)), os.readlink(link)))
    return os.path.join(os.path.normpath(folder), os.path.basename(path))


def present(folder: str, outputs: Collection[str]) -> dict[str, str | None]:
    """Every form of these outputs in the folder, with where it leads; None for a real file."""
    names = [name for name in os.listdir(folder) if files.whole_name(name) in outputs] if os.path.isdir(folder) else []
    paths = {name: os.path.join(folder, name) for name in names}
    return {name: os.readlink(path) if os.path.islink(path) else None for name, path in paths.items()}


def remove(folder: str, outputs: Collection[str]) -> None:
    """A manifest goes first: without it, what a crash leaves of the chunks is no longer a file."""
    linked = [name for name, target in present(folder, outputs).items() if target]
    for name in sorted(linked, key=lambda name: not name.endswith(files.MANIFEST)):
        os.unlink(os.path.join(folder, name))
