"""The checksum list with which a model's publisher pins the ONNX file and its external data."""

import os

from prebuilt.errors import PrebuiltError
from prebuilt.inputs.declaration import Declaration
from prebuilt.records import recipe
from prebuilt.storage import checksums, documents


def faults(declaration: Declaration, present: recipe.Recipe) -> list[str]:
    """Compare the model's files with the list.

    Its names are relative to its own folder or, if it is elsewhere, the model's.
    """
    receipt = present["checksums"]
    found = {
        name: digest
        for name, digest in recipe.inputs(present, recipe.Role.ONNX, recipe.Role.EXTERNAL).items()
        if digest
    }
    if not found:
        return []
    try:
        listed = checksums.parse(documents.read_bytes(declaration.path(receipt)), receipt)
    except PrebuiltError as error:
        return [str(error)]
    starts = [os.path.dirname(name) or os.curdir for name in (receipt, declaration.onnx)]
    refused = []
    for name, digest in found.items():
        names = [os.path.relpath(declaration.path(name), declaration.path(start)) for start in starts]
        expected = next((listed[each] for each in names if each in listed), None)
        if expected is None:
            refused.append(f"{receipt} does not list {name}; get a receipt that does from the model's publisher")
        elif expected != digest:
            refused.append(
                f"{name} has the SHA-256 {digest[:12]}, and {receipt} says {expected[:12]}; download both again"
            )
    return refused
