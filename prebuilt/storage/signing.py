"""Signatures, made and checked by OpenSSH."""

import os
import shutil
import subprocess
from pathlib import Path

from prebuilt.errors import PrebuiltError, UsageError

SUFFIX = ".sig"
# A signature made for one purpose is refused for any other.
RELEASE, STORE = "scons-prebuilt-release", "scons-prebuilt-store"


def _ssh_keygen(*arguments: str | Path, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    if not is_available():
        raise PrebuiltError("signatures need ssh-keygen", "install OpenSSH's client")
    return subprocess.run(["ssh-keygen", "-Y", *arguments], input=data, capture_output=True)


def is_available() -> bool:
    return shutil.which("ssh-keygen") is not None


def _complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    return (result.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"])[0]


def sign(data: bytes, key: str, purpose: str) -> bytes:
    result = _ssh_keygen("sign", "-q", "-f", os.path.abspath(key), "-n", purpose, data=data)
    if result.returncode:
        raise PrebuiltError(f"{key} cannot sign ({_complaint(result)})", "name a private key, or one in your ssh-agent")
    return result.stdout


def check(data: bytes, signature: Path, signers: str | None, purpose: str) -> str:
    """Check the signature of `data`, and return the signer. Without `signers`, check only that it is intact."""
    name = signature.name
    if signers and not os.path.isfile(signers):
        raise UsageError(f"{signers} does not exist", "name an allowed-signers file")
    if not signature.is_file():
        raise PrebuiltError(f"it is not signed: {name} is missing", "get a signed one")
    if (intact := _ssh_keygen("check-novalidate", "-n", purpose, "-s", signature, data=data)).returncode:
        raise PrebuiltError(f"{name} is not a signature of {name.removesuffix(SUFFIX)} as it is now", "get it again")
    if not signers:
        return ""
    allowed = os.path.abspath(signers)
    for principal in os.fsdecode(_ssh_keygen("find-principals", "-f", allowed, "-s", signature).stdout).splitlines():
        if not _ssh_keygen(
            "verify", "-f", allowed, "-I", principal, "-n", purpose, "-s", signature, data=data
        ).returncode:
            return principal
    key = intact.stdout.decode(errors="replace").strip().rpartition(" ")[2]
    raise PrebuiltError(f"{name} is by an unknown signer, {key}", f"add the key to {signers} only if you trust it")
