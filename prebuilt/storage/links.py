"""The links that PrebuiltSelect puts where the daemons look. They hold no bytes, so none can be lost with them."""

import os

from prebuilt.storage import files


def followed(path: str) -> str:
    """The file that is selected at this path, whole or in chunks; where none is, the path itself."""
    link = next((each for each in (path + files.MANIFEST, path) if os.path.islink(each)), None)
    if not link:
        return path
    folder = os.path.dirname(os.path.join(os.path.realpath(os.path.dirname(link)), os.readlink(link)))
    return os.path.join(os.path.normpath(folder), os.path.basename(path))
