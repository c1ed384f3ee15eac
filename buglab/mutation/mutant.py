"""A catalogue entry applied at one site of one script, with its files and diffs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from buglab.mutation.entry import Change, Entry
from buglab.source.edits import Edit, Insert, NotApplicable, Remove
from buglab.source.file import SourceFile
from buglab.source.formats import Written
from buglab.source.notebook import is_notebook
from buglab.source.patches import git_patch, readable_diff
from buglab.source.rewrite import rewrite
from buglab.trace.sites import Site


@dataclass(frozen=True)
class Mutant:
    name: str  # the entry's, plus "@" and a suffix where there are several sites
    entry: Entry
    not_applicable: str = ""  # why it is skipped, as shown to users; then it has no files
    site: Site | None = None  # the mutated statement, in the original source
    setup: Mapping[str, bytes] = field(default_factory=dict)  # files that its reference runs too
    files: Mapping[str, bytes] = field(default_factory=dict)  # set-up and mutation
    witnesses: tuple[tuple[str, int], ...] = ()  # lines whose running proves the mutant ran
    diff: str = ""  # the mutation alone, against the set-up source
    setup_diff: str = ""
    patch: bytes = b""  # from the original to `files`, for `git apply` in the project's root
    edit_failed: bool = False  # skipped because of a bug in buglab, not for lack of a site
    same_as: str = ""  # an earlier mutant of the script that has the same patch


def build_mutant(name: str, entry: Entry, site: Site, change: Change) -> Mutant:
    """Apply the change. Raises `NotApplicable` if the patch is empty or does not compile."""
    edits = [*change.setup, *change.edits]
    _require_not_skipped(edits)
    own = [edit for edit in change.edits if edit not in change.setup]
    undone = [edit for edit in change.setup if edit not in change.edits]
    setup, files, witnesses = {}, {}, []
    diff, setup_diff, patch = "", "", b""
    for file in sorted({edit.file for edit in edits}, key=lambda file: file.name):
        base = _written(file, change.setup, undone)
        mutated = _written(file, change.edits, own)
        if base.data != file.data:
            setup[file.name] = base.data
        files[file.name] = mutated.data
        witnesses += [(file.name, line) for line in mutated.witnesses]
        moved = _moved_lines(file, own) if base.data == file.data else set(base.witnesses)
        diff += readable_diff(file.name, base.text, mutated.text, moved)
        setup_diff += readable_diff(file.name, file.format.text, base.text)
        same_lines = base.data == file.data and not is_notebook(file.name)
        patch += git_patch(file.name, file.data, mutated.data, moved if same_lines else ())
    if not diff:
        raise NotApplicable("the script already has this edit")
    return Mutant(name, entry, "", site, setup, files, tuple(witnesses), diff, setup_diff, patch)


def edited_files(edits: Sequence[Edit]) -> dict[str, bytes]:
    """The files that these edits change. Raises `NotApplicable` as `build_mutant` does."""
    _require_not_skipped(edits)
    edited = {file: _written(file, edits).data for file in {edit.file for edit in edits}}
    return {file.name: data for file, data in edited.items() if data != file.data}


def _written(file: SourceFile, edits: Sequence[Edit], witnessed: Sequence[Edit] = ()) -> Written:
    here = [edit for edit in edits if edit.file is file]
    if not here:
        return Written(file.data, file.format.text)
    try:
        written = rewrite(file, here, witnessed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(written.text, file.name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise NotApplicable(f"the edit would not be valid Python: {error.msg}") from None
    except UnicodeEncodeError as error:
        raise NotApplicable(f"the edit cannot be written in {error.encoding}") from None
    return written


def _require_not_skipped(edits: Sequence[Edit]) -> None:
    for edit in edits:
        nodes = edit.file.walk(edit.node) if isinstance(edit, Remove) else [edit.node]
        if not isinstance(edit, Insert) and any(map(edit.file.is_skipped, nodes)):
            raise NotApplicable("the statement is marked `# buglab: skip`")


def _moved_lines(file: SourceFile, edits: Sequence[Edit]) -> set[int]:
    removed = (edit.node for edit in edits if isinstance(edit, Remove) and edit.file is file)
    return {line for node in removed for line in range(file.start(node)[0], file.end(node)[0] + 1)}
