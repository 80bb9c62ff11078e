"""Names that separate processes must agree on."""

import os

# The lines of a child's log that are meant for the user.
PHASE = "prebuilt-phase: "
NOTICE = "prebuilt-notice: "

STAGE_PREFIX, UNPACKING = ".prebuilt-stage-", ".prebuilt-unpacking"

# A script's JITs are observed while its job's scratch folder holds a folder of this name.
JIT_NOTES = "jits"


LARGE_MODEL_BYTES = 64 << 20  # above this size, we do not save time by keeping a second copy in memory

SHORT_DIGEST = 12  # hex digits of each tinygrad file's digest that a child process is given

BACKUP = "backup"  # the folder in a stage that holds the committed files while a command runs

# At the top of a release.
SUMS, PROVENANCE = "SHA256SUMS", "prebuilt_provenance.intoto.json"
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")

# These stand in a recipe's command for the folders that differ between machines.
ROOT, STAGE, HOME = "@ROOT@", "@STAGE@", "@HOME@"


def is_release(folder: str | os.PathLike[str]) -> bool:
    """Whether we packaged this folder. A SHA256SUMS proves that only if it lists our provenance file."""
    if os.path.exists(os.path.join(folder, PROVENANCE)):
        return True
    try:
        with open(os.path.join(folder, SUMS), "rb") as file:
            return PROVENANCE.encode() in file.read(1 << 22)
    except OSError:
        return False
