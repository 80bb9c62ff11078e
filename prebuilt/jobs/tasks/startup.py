"""What every Python process of a job is told as it starts, in one environment variable."""

from typing import NamedTuple

VARIABLE = "PREBUILT_CHILD"
SHORT_DIGEST = 12  # digits


class Settings(NamedTuple):
    cache: str = ""
    tinygrad: str | None = None  # the package to import
    stand_in: bool = False  # whether host memory stands in for an Adreno GPU
    kernels: str = ""  # the cache of this tinygrad with these flags
    sources: str = ""  # the digests, shortened, of the files of the tinygrad that the cache is named for
    work_groups: str | None = None
    jobs: int | None = None  # scons's -j, if one was given
    root: str = ""  # of the tree, while what is used in it is observed
    withheld: tuple[str, ...] = ()  # the variables of scons's ENV that the process does not get
    is_far: bool = False  # whether the tree is a copy, which may lack files
    scratch: str = ""  # a folder in which to leave findings for the parent
    go: str = ""  # for a task that was started ahead, the file whose appearance has it begin
