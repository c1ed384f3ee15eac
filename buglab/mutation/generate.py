"""Runs every operator on one script, and builds and names the mutants."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Sequence

import libcst as cst

from buglab.errors import CannotJudge
from buglab.execution.target import Target
from buglab.experiment.runs import LiveRun
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.mutant import Change, Entry, Mutant
from buglab.source.edits import Edit, NotApplicable, Remove
from buglab.source.file import SourceFile
from buglab.source.formats import is_notebook
from buglab.source.rewrite import apply_edits, require_not_skipped
from buglab.source.script import Lines, Script, Span
from buglab.source.syntax import chain_of, dotted, reads, target_of
from buglab.source.versions import git_patch, readable_diff
from buglab.trace.events import Backward, Update
from buglab.trace.sites import Site


def generate(
    reference: LiveRun, wanted: Callable[[str], bool] = lambda entry: True
) -> list[Mutant]:
    """Build the script's mutants in the catalogue's order, at least one for each wanted entry."""
    script = script_of(reference)
    _check_has_loop(reference.job.target, script)
    entries = (entry for name, entry in CATALOGUE.items() if wanted(name))
    return _marking_duplicates([m for entry in entries for m in mutants_of(entry, script)])


def script_of(reference: LiveRun) -> Script:
    def witness(lines: Lines) -> set[tuple[str, int]]:
        job = dataclasses.replace(
            reference.job, witnesses=lines, measure_memory=False, experiments=False
        )
        trace = LiveRun(job, reference.runner).run.trace
        if not trace.outcome.completed:  # then each mutant's own witnesses must tell
            return set(lines)
        return {(file, line) for file, line in lines if f"{file}:{line}" in trace.witnessed}

    return Script(reference.job.target.project.root, reference.run, witness)


def _marking_duplicates(mutants: Sequence[Mutant]) -> list[Mutant]:
    first: dict[object, str] = {}
    marked = []
    for mutant in mutants:
        sides = frozenset(mutant.files.items()), frozenset(mutant.setup.items())
        name = first.setdefault(sides, mutant.name)
        is_duplicate = mutant.diff and name != mutant.name
        marked.append(dataclasses.replace(mutant, same_as=name) if is_duplicate else mutant)
    return marked


def mutants_of(entry: Entry, script: Script) -> list[Mutant]:
    try:
        spans = entry.find(script)
        spans.sort(key=lambda span: (span.file.name, span.file.start(span.statements[0])))
        names, sites = _names(entry, spans), list(map(_site_of, spans))
    except Exception as error:
        return [_skipped(entry.name, entry, error)]
    mutants = []
    for name, span, site in zip(names, spans, sites, strict=True):
        try:
            change = entry.edit(script, span)
            mutants.append(_build_mutant(name, entry, change.site or site, change))
        except Exception as error:
            mutants.append(_skipped(name, entry, error, f" ({site.place})"))
    return mutants


def _skipped(name: str, entry: Entry, error: Exception, where: str = "") -> Mutant:
    """Turn an operator's error into a skipped mutant, so that the other mutants still run."""
    if isinstance(error, CannotJudge):
        raise error
    if isinstance(error, NotApplicable):
        return Mutant(name, entry, f"not applicable: {error}{where}")
    message = str(error).strip().partition("\n")[0][:200]
    reason = f"buglab failed to write this edit, with {type(error).__name__}: {message}"
    return Mutant(name, entry, f"invalid patch: {reason}{where}", edit_failed=True)


def _site_of(span: Span) -> Site:
    statement = span.statements[0]
    is_decorated = isinstance(statement, cst.FunctionDef)
    return span.file.site_of(span.path.frame.node if is_decorated else statement)


def _check_has_loop(target: Target, script: Script) -> None:
    updates = script.run.of(Update)
    if not updates:
        raise CannotJudge(f"{target.label} made no update, so there is no training loop to mutate")
    passes = script.by_path(script.run.of(Backward))
    stepping = script.by_path(updates)
    if all(path in passes for path in stepping) and (stepping or not passes):
        call = next((f" (called at {u.stack[-1].place})" for u in updates if u.stack), "")
        raise CannotJudge(
            f"the training loop of {target.label} lies wholly inside a library{call}, so there is "
            "nothing to mutate; `buglab check` and `buglab diff` still work on it"
        )


def _names(entry: Entry, spans: Sequence[Span]) -> list[str]:
    if len(spans) == 1:
        return [entry.name]
    names, seen = [], Counter[str]()
    for suffix in map(_suffix, spans):
        seen[suffix.lower()] += 1  # some file systems ignore case
        count = seen[suffix.lower()]
        names.append(f"{entry.name}@{suffix}" + (f"-{count}" if count > 1 else ""))
    return names


def _suffix(span: Span) -> str:
    """Name a site by its function and the object it acts on, so that other edits keep the name."""
    file, statement = span.file, span.statements[0]
    if isinstance(statement, cst.FunctionDef):
        words = [statement.name.value]
    else:
        function = span.path.frame.function
        words = [function.name.value] if function else []
        words += [] if isinstance(statement, cst.With) else _subject(span)
    words = words or [file.name.rpartition("/")[2].partition(".")[0]]
    return re.sub(r"[^\w.]", "_", ".".join(words))[:60]


def _subject(span: Span) -> list[str]:
    file, statement = span.file, span.statements[0]
    if target := dotted(target_of(statement)):
        return [target[-1]]
    fallback: list[str] = []
    for name in reads(file, statement):
        chain = chain_of(file, name, statement)
        parts = dotted(chain)[:-1] if isinstance(file.parent(chain), cst.Call) else dotted(chain)
        fallback = fallback or [name.value]
        found = file.scope_of(name)[name.value]
        imported = any(
            isinstance(getattr(b, "node", None), cst.Import | cst.ImportFrom) for b in found
        )
        if parts and not imported:
            return [parts[-1]]
    return fallback


def _build_mutant(name: str, entry: Entry, site: Site, change: Change) -> Mutant:
    """Apply the change. Raises `NotApplicable` if the patch is empty or does not compile."""
    edits = [*change.setup, *change.edits]
    require_not_skipped(edits)
    own = [edit for edit in change.edits if edit not in change.setup]
    undone = [edit for edit in change.setup if edit not in change.edits]
    setup, files, witnesses = {}, {}, []
    diff, setup_diff, patch = "", "", b""
    for file in sorted({edit.file for edit in edits}, key=lambda file: file.name):
        base = apply_edits(file, change.setup, undone)
        mutated = apply_edits(file, change.edits, own)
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


def _moved_lines(file: SourceFile, edits: Sequence[Edit]) -> set[int]:
    removed = (edit.node for edit in edits if isinstance(edit, Remove) and edit.file is file)
    return {line for node in removed for line in range(file.start(node)[0], file.end(node)[0] + 1)}
