"""Names that separate processes must agree on."""

import os

# The lines of a child's log that are meant for the user.
PHASE = "prebuilt-phase: "
NOTICE = "prebuilt-notice: "

STAGE_PREFIX, UNPACKING = ".prebuilt-stage-", ".prebuilt-unpacking"

# A script's JITs are observed while its job's scratch folder holds a folder of this name.
JIT_NOTES = "jits"


LARGE_MODEL_BYTES = 64 << 20  # beyond this, no time is saved at the price of a second copy in memory

SHORT_DIGEST = 12  # digits, of each of tinygrad's files as a child is told of it

BACKUP = "backup"  # in a stage: the committed files, while a command runs

# At the top of a release.
SUMS, PROVENANCE = "SHA256SUMS", "prebuilt_provenance.intoto.json"
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")

# In a recipe's command, what differs between machines.
ROOT, STAGE, HOME = "@ROOT@", "@STAGE@", "@HOME@"


def is_release(folder: str | os.PathLike[str]) -> bool:
    """Other things have a SHA256SUMS too. Ours names our provenance."""
    if os.path.exists(os.path.join(folder, PROVENANCE)):
        return True
    try:
        with open(os.path.join(folder, SUMS), "rb") as file:
            return PROVENANCE.encode() in file.read(1 << 22)
    except OSError:
        return False
