"""Compare what two runs print or log. NEW must show each of OLD's numbers, in any wording."""

import re
from collections.abc import Collection, Iterator, Sequence

from buglab.analysis.printed_lines import MASK, TENSORBOARD, Line, excerpt, quoted, shown_lines
from buglab.analysis.run import Run
from buglab.comparison.difference import NOTHING, Cause, Difference, Mismatch
from buglab.comparison.precision import Tolerance
from buglab.comparison.series import (
    Clash,
    Series,
    Value,
    first_clash,
    is_due,
    positions_of_means,
    row_clash,
    series_clash,
    series_in,
)


def printed_difference(
    old: Run, new: Run, tolerance_at: Tolerance, noisy: Collection[str]
) -> Difference | None:
    """The first number that both runs print after one update, and differently."""
    before, after = (series_in(shown_lines(run), tolerance_at) for run in (old, new))
    clashes = (
        _at_shared_steps(s, after[key])
        for key, s in before.items()
        if key in after and key not in noisy
    )
    found = (_difference(a, b) for a, b in filter(None, clashes) if a and b)
    return min(found, key=lambda difference: difference.step, default=None)


def line_mismatches(
    old: Sequence[Line],
    new: Sequence[Line],
    tolerance_at: Tolerance,
    excused: Collection[str],
    elsewhere: Sequence[Line] = (),
    final_step: int | None = None,
) -> Iterator[Mismatch]:
    """Find OLD's printed numbers and words that NEW lacks or has changed.

    `elsewhere` is what NEW's other ranks print. OLD's values at `final_step` must be in NEW. A
    mismatch in an `excused` key is reported without searching NEW's other lines for its value.
    """
    if [line.text for line in old] == [line.text for line in new]:
        return
    before, after = series_in(old, tolerance_at), series_in(new, tolerance_at)
    known = {(line.template, line.step) for line in old}
    unknown = [line for line in new if (line.template, line.step) not in known]
    spare = [
        *series_in(unknown, tolerance_at).values(),
        *series_in(elsewhere, tolerance_at).values(),
    ]
    found_as: dict[str, Series] = {}
    has_failed = False  # stop searching after one lost number, since a line may have thousands
    for key, series in before.items():
        theirs = after.get(key)
        clash = _clash(series, theirs, final_step) if theirs else (series.values[-1], None)
        if clash and clash[1] is None and key not in excused:
            if has_failed:
                continue
            previous = found_as.get(series.line.key(series.index - 1))
            candidates = (each for each in spare if _may_stand_for(each, series, previous))
            if found := next((c for c in candidates if not _clash(series, c, final_step)), None):
                found_as[key] = found
                _remove_matched(found, series, spare)
                continue
            has_failed, clash = True, (clash[0], _likely_replacement(series, spare))
        if clash:
            is_sure = theirs is None or bool(theirs.by_step.keys() & series.by_step)
            name = quoted((clash[0] or series.values[-1]).line or series.line, series.index)
            yield Mismatch(
                key, _difference(*clash, series.line.label(series.index)), is_sure, name=name
            )
    yield from _lost_words(old, [*new, *elsewhere], tolerance_at, excused)


def _at_shared_steps(old: Series, new: Series) -> Clash | None:
    pairs: list[tuple[Value, Value]] = []
    for step in (step for step in old.by_step if step in new.by_step):
        a, b = old.by_step[step], new.by_step[step]
        if len(a) == len(b):
            pairs += zip(a, a if old.key == new.key and _are_reordered(a, b) else b, strict=True)
        elif clash := series_clash(a, b):
            return first_clash(pairs) or clash
    return first_clash(pairs)


def _are_reordered(old: Sequence[Value], new: Sequence[Value]) -> bool:
    """Whether separate print calls only changed order. Rows from one call must keep theirs."""
    lines = [[value.line for value in side if value.line] for side in (old, new)]
    before, after = (sorted(line.numbers for line in side) for side in lines)
    return len({line.stack for line in lines[0]}) == len(old) and before == after


def _clash(old: Series, new: Series, final_step: int | None) -> Clash | None:
    last, steps = max(old.by_step), list(new.by_step)
    clash = _at_shared_steps(old, new)
    if clash is None and last in new.by_step:
        return None
    if row_clash(old.values, new.values) is None:
        return None  # the same values, printed sooner or later
    if clash is not None:
        few, many = sorted((old.values, new.values), key=len)
        is_averaged = len(few) < len(many) and positions_of_means(few, many)
        return None if is_averaged and (last != final_step or last in steps) else clash
    # If NEW logs less often, it may end before OLD's last value is due.
    goes_on = steps[-1] > last or not is_due(steps, last)
    is_thinned = goes_on and last != final_step and old.by_step.keys() & steps
    return None if is_thinned else (old.values[-1], None)


def _may_stand_for(new: Series, old: Series, previous: Series | None) -> bool:
    """Whether `new` could be `old` reworded: order is kept, and no label gets another number."""
    label, own = old.line.label(old.index), new.line.label(new.index)
    if previous and not own:
        return previous.line is new.line and previous.index < new.index
    if label == own or not label:
        return True
    return f"{MASK} {label} {MASK}" not in " ".join((MASK, *new.line.words))


def _remove_matched(new: Series, old: Series, spare: list[Series]) -> None:
    shared = old.by_step.keys() & new.by_step.keys()
    for step in shared or list(new.by_step):
        del new.by_step[step]
    if not new.by_step:
        spare.remove(new)


def _likely_replacement(old: Series, spare: Sequence[Series]) -> Value | None:
    """The line that NEW seems to print instead of this one, to quote in the message."""
    step, words = max(old.by_step), set(old.line.words) - {MASK}
    values = (series.by_step[step][-1] for series in spare if step in series.by_step)
    return next((v for v in values if v.line and (not words or words & {*v.line.words})), None)


def _lost_words(
    old: Sequence[Line], new: Sequence[Line], tolerance_at: Tolerance, excused: Collection[str]
) -> Iterator[Mismatch]:
    """Words can be results, such as a predicted label. Each print call's last words must remain."""
    last: dict[object, list[Line]] = {}
    for line in (line for line in old if tolerance_at(line.step) is not None):
        lines = last.setdefault((line.stack, line.source), [])
        if lines and lines[0].step < line.step:
            lines.clear()
        lines.append(line)
    for lines in last.values():
        later = [line for line in new if line.step >= lines[0].step - 1]
        text, position = f" {' '.join(word for line in later for word in line.words)} ", 0
        for line in lines:
            named = [index for index, word in enumerate(line.words) if word != MASK]
            counted = {index for index in named if line.key(index) not in excused}
            if not counted and (line.numbers or not named):
                continue
            shown = counted or set(named)  # an excused message is still noted if it disappears
            span = range(min(shown), max(shown) + 1)
            pattern = " ".join(line.words[index] if index in shown else r"\S+" for index in span)
            if found := re.compile(f" {pattern}(?= )").search(text, position * bool(counted)):
                position = found.end() if counted else position
                continue
            other = next((each for each in later if each.words[:1] == line.words[:1]), None)
            difference = _difference(Value("", 0, line), Value("", 0, other))
            yield Mismatch(
                line.key(span[0]), difference, is_discrete=True, name=quoted(line, span[0])
            )


def _difference(a: Value | None, b: Value | None, label: str = "") -> Difference:
    old, new = a and a.line, b and b.line
    line = old or new
    assert line is not None
    detail = f'the number after "{label[-40:]}" in a printed line' if label else "a printed line"
    if line.source.startswith(TENSORBOARD):
        detail = "a scalar logged to TensorBoard"
    texts = (
        excerpt(v.line.text, v.line.text.find(v.text)) if v and v.line else NOTHING for v in (a, b)
    )
    sites = old.site if old else None, new.site if new else None
    return Difference(line.step, Cause.PRINTED, detail, next(texts), next(texts), *sites)
