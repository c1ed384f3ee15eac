"""Find the first step at which two runs' weights diverge, and what differed first in it.

Both runs begin that step with the same weights, so its batch, loss, gradient and learning rate show
the cause. A gap that looks like rounding may still be real: `lockstep` and `drift` decide that.
"""

import functools
from collections.abc import Iterator

from buglab.analysis.ledger import Use
from buglab.analysis.run import Run, Step, by_call_site
from buglab.analysis.wording import count, told_apart
from buglab.comparison.difference import (
    Cause,
    Difference,
    Shown,
    between,
    on_any_rank,
    rank_pairs,
    site_of,
)
from buglab.comparison.precision import (
    FLOAT32,
    alike,
    describe,
    gap,
    rescaled,
    rounding_of,
    total,
    weight_distance,
)
from buglab.trace.events import (
    Batch,
    Clear,
    Forward,
    Loss,
    ModeSet,
    OptimizerSettings,
    ScheduleStep,
    Setting,
    Update,
)
from buglab.trace.sites import Site

_SAME_RATE = 1e-6  # a schedule may be computed in float32
_SIX_DIGITS = 6e-6  # a baseline of format 1 kept only these of each optimizer setting
TARGETS = "the targets"
_NamedSettings = frozenset[tuple[str, Setting]]


def first_divergence(old: Run, new: Run) -> int | None:
    """The first step at which the weights of any rank diverge."""
    return min(
        filter(None, (_divergence_on_rank(a, b) for a, b in rank_pairs(old, new))), default=None
    )


def judge_ranks(old: Run, new: Run, number: int, exact: bool) -> Difference | None:
    """Call `judge` on every rank. The cause may be on a rank whose own weights still match."""

    def on_rank(a: Run, b: Run) -> Difference | None:
        if number > min(a.trace.steps, b.trace.steps):
            return None
        return judge(a, b, number, exact and _divergence_on_rank(a, b) == number)

    return on_any_rank(on_rank, old, new)


def _divergence_on_rank(old: Run, new: Run) -> int | None:
    """The first update that makes the weights differ, or would if its learning rate were not 0."""
    diverges_at = _first_other_weights(old, new)
    for step in reversed(range(1, diverges_at or 0)):
        a, b = old.steps[step - 1], new.steps[step - 1]
        if any(a.lrs + b.lrs) or not (a.lrs and b.lrs):
            break
        if _shows_a_change(a, b):
            diverges_at = step
    return diverges_at


def _first_other_weights(old: Run, new: Run) -> int | None:
    """Digests, which only some steps have, prove a divergence. The steps in between locate it."""
    if _same_updates_in_another_order(old, new):
        return None
    suspect = None
    for a, b in zip(old.steps, new.steps, strict=False):
        if a.digest is not None and b.digest is not None:
            if a.digest != b.digest:
                return suspect or a.number
            suspect = None
        elif suspect is None and _shows_a_change(a, b):
            suspect = a.number
    if suspect is None:
        return None
    last = min(len(old.steps), len(new.steps)) - 1
    return suspect if _sketches_differ(old.steps[last], new.steps[last]) else None


def _same_updates_in_another_order(old: Run, new: Run) -> bool:
    """Whether independent optimizers only step in another order, which renumbers the steps."""
    if len(old.steps) == len(new.steps) or len(old.of(Update)) != len(new.of(Update)):
        return False
    return sorted(u.sketch for u in old.of(Update)) == sorted(u.sketch for u in new.of(Update))


def _sketches_differ(a: Step, b: Step) -> bool:
    if len(a.updates) == len(b.updates):
        return sorted(u.sketch for u in a.updates) != sorted(u.sketch for u in b.updates)
    distance, norm = weight_distance(a, b)
    return distance > 8 * FLOAT32 * norm


def _shows_a_change(a: Step, b: Step) -> bool:
    return _sketches_differ(a, b) or gap(a.grad_norm, b.grad_norm) > 1e-12 or a.lrs != b.lrs


def judge(old: Run, new: Run, number: int, exact: bool) -> Difference | None:
    """The first difference in a step that began with equal weights. None if it may be rounding."""
    a, b = old.steps[number - 1], new.steps[number - 1]
    tolerance = rounding_of(a.forwards)
    if tolerance != rounding_of(b.forwards):
        return mode_difference(a, b)
    effects = list(_result_differences(old, new, a, b, tolerance))
    distance, norm = weight_distance(a, b)
    if not effects and exact and distance > a.size / 2 + 8 * FLOAT32 * norm:
        return _weights_differ(a, b)  # the weights differ by far more than rounding
    if not effects and exact:
        tolerance = 0.0
        effects = [*_result_differences(old, new, a, b, tolerance), _weights_differ(a, b)]
    if not effects:
        return None
    # Different inputs are the cause only if they changed the loss.
    effect, has_same_loss = effects[0], a.loss is not None and a.loss == b.loss
    if effect.cause is Cause.FORWARD or (effect.cause is Cause.GRADIENT and not has_same_loss):
        # Inputs that have differed harmlessly since the first step are not the cause either.
        return next(
            _input_differences(a, b, tolerance, number == 1 or same_inputs(old, new)), effect
        )
    return effect


def setup_difference(
    old: Run, new: Run, number: int, *, with_rates: bool = True
) -> Difference | None:
    """Compare modes, learning rates and optimizer settings, which rounding cannot change."""
    a, b = old.steps[number - 1], new.steps[number - 1]
    return mode_difference(a, b) or (
        rate_difference(old, new, a, b, _SAME_RATE) if with_rates else None
    )


def order_difference(old: Run, new: Run, number: int) -> Difference | None:
    """Compare the batch and the order of the calls, which do not depend on the weights."""
    a, b = old.steps[number - 1], new.steps[number - 1]
    # With several forward passes, one's input may be another's output, and drift with the weights.
    is_data = len(a.forwards) == len(b.forwards) == 1 and same_inputs(old, new)
    batch = batch_difference(a, b, rounding_of(a.forwards)) if is_data else None
    return batch or handling_difference(old, new, a, b)


def _input_differences(
    a: Step, b: Step, tolerance: float, inputs_count: bool
) -> Iterator[Difference]:
    before = [total(backward.weights for backward in step.backwards) for step in (a, b)]
    if before[0][1] == before[1][1] and not alike(before[0], before[1], tolerance):
        sites = site_of(*a.forwards), site_of(*b.forwards)
        values = map(describe, before)
        yield between(a.number, Cause.INITIAL_WEIGHTS, "the weights", values, sites, Shown.DIGESTS)
    if inputs_count and (batch := batch_difference(a, b, tolerance)):
        yield batch
    mode = mode_difference(a, b)
    if a.forwards and b.forwards and a.forwards[0].rng != b.forwards[0].rng and mode is None:
        x, y = a.forwards[0], b.forwards[0]
        if x.dropout_on or x.inputs == y.inputs:
            states = f"{x.rng:08x}", f"{y.rng:08x}"
            yield between(
                a.number,
                Cause.RNG,
                "the random generator's state",
                states,
                (site_of(x), site_of(y)),
            )
    if mode:
        yield mode


def _result_differences(
    old: Run, new: Run, a: Step, b: Step, tolerance: float
) -> Iterator[Difference]:
    gradient = norm_difference(a, b, tolerance) or handling_difference(old, new, a, b)
    if gap(a.loss, b.loss) > tolerance and (gradient or not rescaled(a, b)):
        sites = [
            site_of(
                *(e for e in s.events if isinstance(e, Loss) and e.consumed),
                *s.forwards,
                *s.backwards,
            )
            for s in (a, b)
        ]
        yield between(a.number, Cause.FORWARD, "the loss", told_apart(a.loss, b.loss), sites)
    if gradient:
        yield gradient
    if rate := rate_difference(old, new, a, b, min(tolerance, _SAME_RATE)):
        yield rate
    if a.skipped != b.skipped:
        fates = ("skipped" if step.skipped else "applied" for step in (a, b))
        sites = [site_of(*step.updates) for step in (a, b)]
        yield between(a.number, Cause.UPDATE, "the step whose gradient overflowed", fates, sites)


def _weights_differ(a: Step, b: Step) -> Difference:
    sites = site_of(*a.updates), site_of(*b.updates)
    if gap(a.size, b.size) > 1e-3:
        sizes = told_apart(a.size, b.size)
        return between(a.number, Cause.UPDATE, "the size of the update (estimated)", sizes, sites)
    digests = (f"digest {s.digest % 2**32:08x}" if s.digest else "other values" for s in (a, b))
    return between(
        a.number, Cause.UPDATE, "the weights after the update", digests, sites, Shown.DIGESTS
    )


def fed_forwards(step: Step) -> list[Forward]:
    """The forward passes whose input is data, and not another module's output."""
    return [forward for forward in step.forwards if not forward.inputs_have_graph]


def batch_site(step: Step) -> Site | None:
    return site_of(*(e for e in reversed(step.events) if isinstance(e, Batch)), *step.forwards)


def batch_difference(a: Step, b: Step, tolerance: float) -> Difference | None:
    fed, sites = (fed_forwards(a), fed_forwards(b)), (batch_site(a), batch_site(b))
    old, new = (total(forward.inputs for forward in side) for side in fed)
    rows = [sum(forward.rows for forward in side) for side in fed]
    outputs = [total(forward.outputs for forward in side) for side in fed]
    # An extra argument that leaves the output as it was is no change of the input.
    is_extra = old[1] != new[1] and outputs[0][1] and alike(outputs[0], outputs[1], tolerance)
    if old[1] and new[1] and not alike(old, new, tolerance) and not is_extra:
        if rows[0] != rows[1]:
            counts = (count(number, "row") for number in rows)
            return between(a.number, Cause.BATCH, "the model's input", counts, sites)
        values = describe(old), describe(new)
        return between(a.number, Cause.BATCH, "the model's input", values, sites, Shown.DIGESTS)
    targets = [[e.targets for e in s.events if isinstance(e, Loss) and e.consumed] for s in (a, b)]
    comparable = (old[0] == new[0] or is_extra) and len(targets[0]) == len(targets[1]) == 1
    if comparable and all(targets[0] + targets[1]) and targets[0] != targets[1]:
        digests = (f"digest {digest:08x}" for [digest] in targets)
        return between(a.number, Cause.BATCH, TARGETS, digests, sites, Shown.DIGESTS)
    return None


def unlike_modes(a: list[Forward], b: list[Forward]) -> tuple[str, str] | None:
    """Describe each side's dropout, BatchNorm and autocast modes, where they differ."""
    old, new = _modes(a), _modes(b)
    unlike = [kind for kind in old if old[kind] != new[kind]]
    if not unlike or not (a and b):
        return None
    return " and ".join(old[kind] for kind in unlike), " and ".join(new[kind] for kind in unlike)


def _modes(forwards: list[Forward]) -> dict[str, str]:
    dtypes = sorted({forward.autocast for forward in forwards if forward.autocast})
    return {
        "dropout": "dropout on" if any(f.dropout_on for f in forwards) else "dropout off",
        "norm": f"BatchNorm in {'train' if any(f.norm_on for f in forwards) else 'eval'} mode",
        "autocast": f"autocast to {dtypes[0]}" if dtypes else "no autocast",
    }


def mode_difference(a: Step, b: Step) -> Difference | None:
    modes = unlike_modes(a.forwards, b.forwards)
    if modes is None:
        return None
    sites = (
        site_of(*(e for e in reversed(step.events) if isinstance(e, ModeSet)), *step.forwards)
        for step in (a, b)
    )
    return between(a.number, Cause.MODE, "the mode in training", modes, sites, Shown.MODES)


def rate_difference(old: Run, new: Run, a: Step, b: Step, tolerance: float) -> Difference | None:
    if a.lrs and b.lrs:
        pairs = list(zip(a.lrs, b.lrs, strict=False))
        unlike = [
            (x, y) for x, y in pairs if gap(x, y) > tolerance and abs(x - y) > 1e-9 * tolerance
        ]
        if len(a.lrs) != len(b.lrs) and not unlike:
            unlike = [(a.lrs[-1], b.lrs[-1])]
        if unlike:
            sites = (_rate_site(run, step) for run, step in ((old, a), (new, b)))
            return between(a.number, Cause.LR, "the learning rate", told_apart(*unlike[0]), sites)
    settings = _settings(old)[a.number - 1], _settings(new)[b.number - 1]
    if 1 in (old.trace.format, new.trace.format):
        tolerance = _SIX_DIGITS
    if all(settings) and (names := _changed_settings(*settings, tolerance)):
        own = (_describe_settings(mine, names) for mine in settings)
        sites = (site_of(*step.updates) for step in (a, b))
        return between(a.number, Cause.UPDATE, "the optimizer's setting", own, sites)
    return None


def _changed_settings(old: _NamedSettings, new: _NamedSettings, tolerance: float) -> set[str]:
    """The names of the settings that have a value on one side and no close one on the other."""

    def is_close(a: Setting, b: Setting) -> bool:
        return len(a) == len(b) and all(
            (x is None) == (y is None) and gap(x, y) <= tolerance for x, y in zip(a, b, strict=True)
        )

    return {
        name
        for mine, theirs in ((old, new), (new, old))
        for name, value in mine - theirs
        if not any(name == other and is_close(value, each) for other, each in theirs)
    }


def _describe_settings(settings: _NamedSettings, names: set[str]) -> str:
    """List every value that a parameter group has for these settings."""
    spelt = (
        f"{name}={','.join('?' if number is None else f'{number:.7g}' for number in setting)}"
        for name, setting in settings
        if name in names
    )
    return " and ".join(sorted(spelt)) or "unset"


def _rate_site(run: Run, step: Step) -> Site | None:
    steps = run.of(ScheduleStep)
    earlier = [event for event in steps if event.step < step.number]
    return site_of(*earlier[-1:], *steps[:1], *step.updates)


@functools.lru_cache(maxsize=4)
def _settings(run: Run) -> list[_NamedSettings]:
    """List the optimizer settings in force at each step. An update records only changes."""
    latest: dict[int | None, _NamedSettings] = {}
    in_force: list[_NamedSettings] = [frozenset()] * run.trace.steps
    for update in run.of(Update):
        if update.settings:
            latest[update.optimizer] = _comparable(update.settings)
        in_force[update.step - 1] |= latest.get(update.optimizer, frozenset())
    return in_force


def _comparable(settings: OptimizerSettings) -> _NamedSettings:
    """Flatten the settings. With no weight decay, it does not matter whether that is decoupled."""
    return frozenset(
        (name, setting)
        for name, values in settings.values.items()
        if name != "decoupled_weight_decay" or any(settings.weight_decays)
        for setting in values
    )


def norm_difference(a: Step, b: Step, tolerance: float) -> Difference | None:
    norms = {"the gradient norm that the optimizer got": (a.grad_norm, b.grad_norm)}
    if len(a.clips) == len(b.clips) == 1 and gap(a.grad_norm, b.grad_norm) <= max(tolerance, 1e-5):
        norms["the gradient norm before clipping"] = a.clips[0].before, b.clips[0].before
    detail = max(norms, key=lambda name: gap(*norms[name]))
    if gap(*norms[detail]) <= tolerance:
        return None
    sites = _gradient_site(a, b), _gradient_site(b, a)
    return between(a.number, Cause.GRADIENT, detail, told_apart(*norms[detail]), sites)


def handling_difference(old: Run, new: Run, a: Step, b: Step) -> Difference | None:
    """Whether one update used a stale, scaled or missing gradient and the other did not."""
    if len(a.updates) * len(b.updates) > 1 or a.updates[0].edited or b.updates[0].edited:
        return None
    states = (
        _describe_gradient(old.ledger.use_of(a.updates[0])),
        _describe_gradient(new.ledger.use_of(b.updates[0])),
    )
    if states[0] == states[1]:
        return None
    sites = _gradient_site(a, b), _gradient_site(b, a)
    return between(a.number, Cause.GRADIENT, "the gradient that the update used", states, sites)


def _describe_gradient(use: Use) -> str:
    if use.added_to or use.repeated:
        return "partly or wholly from an earlier step"
    if use.scaled and use.update.scale is None:
        return "still scaled"
    return "fresh" if use.sources else "missing"


def _gradient_site(step: Step, other: Step) -> Site | None:
    """The line most likely to explain another gradient: a `zero_grad`, a clip or a `backward`."""
    if not step.grad_norm or any(backward.held for backward in other.backwards[:1]):
        clears = [event for event in step.events if isinstance(event, Clear) and event.stack]
        return site_of(*clears, *reversed(step.backwards), *step.updates)
    made = [side.backwards[-1].norm if side.backwards else None for side in (step, other)]
    clips = step.clips if made[0] == made[1] else []
    return site_of(*clips, *reversed(step.backwards), *step.updates)


@functools.lru_cache(maxsize=1)  # it is asked for every step
def same_inputs(old: Run, new: Run) -> bool:
    """Whether both models take the same tensors in the first step, so that later inputs compare.

    A refactor may move a normalisation from the loader into the model, or a softmax from the model
    into the loss. Training is then the same, although the model's inputs or outputs are not.
    """
    return _match_in_first_step(old, new, "inputs")


def same_outputs(old: Run, new: Run) -> bool:
    return _match_in_first_step(old, new, "outputs")


def _match_in_first_step(old: Run, new: Run, edge: str) -> bool:
    firsts = [[place[0] for place in by_call_site(run.training)] for run in (old, new)]
    a, b = (
        total(getattr(forward, edge) for forward in side if not forward.step) for side in firsts
    )
    return alike(a, b, rounding_of(firsts[0]))
