"""A catalogue entry, applied at one site of one script."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from buglab.mutation.entry import Entry
from buglab.trace.sites import Site


@dataclass(frozen=True)
class Mutant:
    name: str  # the entry's, plus "@" and a suffix where there are several sites
    entry: Entry
    not_applicable: str = ""  # why it is skipped, and then the rest is empty
    site: Site | None = None  # the mutated statement, in the original source
    setup: Mapping[str, bytes] = field(default_factory=dict)  # what both sides run, as `Job.files`
    files: Mapping[str, bytes] = field(default_factory=dict)  # set-up and mutation
    witnesses: tuple[tuple[str, int], ...] = ()  # if any of them ran, the mutated code ran
    diff: str = ""  # the mutation alone, against the set-up source
    setup_diff: str = ""
    patch: bytes = b""  # from the original to `files`, for `git apply` in the project's root
