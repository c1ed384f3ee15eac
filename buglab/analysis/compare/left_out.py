"""Naming the results of a run that a comparison could not vouch for."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from buglab.analysis.compare.arrays import final_arrays
from buglab.analysis.compare.printed import lines_only_in, unsteady_lines
from buglab.analysis.compare.ranks import rank_pairs
from buglab.analysis.printed_lines import Line
from buglab.analysis.run import Run
from buglab.analysis.wording import some_of
from buglab.trace.events import LoggedScalar, SavedArray


def outputs_left_out(old: Run, new: Run) -> list[str]:
    """Each follows "not compared: "."""
    # Of jobs of different sizes, the first ranks stand for all.
    pairs = rank_pairs(old, new) if len(old.ranks) == len(new.ranks) else [(old, new)]
    return list(dict.fromkeys(each for a, b in pairs for each in _left_out_on_rank(a, b)))


def _left_out_on_rank(old: Run, new: Run) -> Iterator[str]:
    a, b = old.trace, new.trace
    ended = old.ran_to_its_end and new.ran_to_its_end
    if ended or a.steps == b.steps:
        lacking = [line for line in lines_only_in(old, new) if b.format > 1 or not line.is_logged]
        if lacking:
            yield f"lines that only the old run has: {_quoted(lacking)}"
    if not ended and (names := _changed(_results_in_files(old), _results_in_files(new))):
        yield f"{some_of(names)}, still being written when the run was stopped"
    if names := _changed(a.unread_files, b.unread_files):
        yield f"{some_of(names)}, whose bytes differ and which buglab cannot read in full"
    if 1 in (a.format, b.format):
        newer = max(old, new, key=lambda run: run.trace.format)
        names = [saved.name for saved in newer.of(SavedArray)]
        names += [f"TensorBoard's {scalar.tag}" for scalar in newer.of(LoggedScalar)]
        if names:
            yield f"{some_of(names)}, which a baseline of format 1 lacks; record it again"


def unsteady_outputs(run: Run, rerun: Run, noisy: Collection[str]) -> list[str]:
    """Name what `noisy` leaves out, but for timings. `rerun` is the one with the fast clock."""
    places = dict.fromkeys(place for rank in run.ranks for place in final_arrays(rank))
    found = [f"the array saved {place}" for place in places if place in noisy]
    if lines := [line for a, b in rank_pairs(run, rerun) for line in unsteady_lines(a, b, noisy)]:
        found.append(f"numbers in {_quoted(lines)}")
    return [f"what varies between two runs of one script: {some_of(found)}"] if found else []


def changed_early_files(old: Run, new: Run) -> list[str]:
    """The files that differ in what they held before the model first ran."""

    def early(run: Run) -> dict[str, list[str]]:
        lines = old.trace.early_lines | new.trace.early_lines | run.trace.early_lines
        files = run.trace.files
        return {name: files[name].splitlines()[: lines[name]] for name in files if name in lines}

    return _changed(early(old), early(new))


def _results_in_files(run: Run) -> dict[str, list[str]]:
    early = run.trace.early_lines
    return {name: text.splitlines()[early.get(name, 0) :] for name, text in run.trace.files.items()}


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [name for name in old if name in new and old[name] != new[name]]


def _quoted(lines: Iterable[Line]) -> str:
    return some_of(f'"{line.text[:80]}"' + (f" in {line.file}" * bool(line.file)) for line in lines)
