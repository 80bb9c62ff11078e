"""The symbolic links that PrebuiltSelect puts where the daemons look. Deleting one loses no data."""

import os
from collections.abc import Collection

from prebuilt.storage import files


def followed(path: str) -> str:
    """The file that PrebuiltSelect has linked at this path, or the path itself if there is no link."""
    link = next((each for each in (path + files.MANIFEST, path) if os.path.islink(each)), None)
    if not link:
        return path
    folder = os.path.dirname(os.path.join(os.path.realpath(os.path.dirname(link)), os.readlink(link)))
    return os.path.join(os.path.normpath(folder), os.path.basename(path))


def present(folder: str, outputs: Collection[str]) -> dict[str, str | None]:
    """Maps each file or chunk of these outputs in the folder to its link's target, or to None for a real file."""
    names = [name for name in os.listdir(folder) if files.whole_name(name) in outputs] if os.path.isdir(folder) else []
    paths = {name: os.path.join(folder, name) for name in names}
    return {name: os.readlink(path) if os.path.islink(path) else None for name, path in paths.items()}


def remove(folder: str, outputs: Collection[str]) -> None:
    """Remove the links, manifest first, so that after a crash no reader takes the remaining chunks for a file."""
    linked = [name for name, target in present(folder, outputs).items() if target]
    for name in sorted(linked, key=lambda name: not name.endswith(files.MANIFEST)):
        os.unlink(os.path.join(folder, name))
