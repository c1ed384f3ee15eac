"""How the gradient of one step differs, in size or in how it was handled."""

from buglab.analysis.compare.closeness import gap
from buglab.analysis.compare.difference import Cause, Difference, between, site_of
from buglab.analysis.ledger import Use
from buglab.analysis.run import Run, Step
from buglab.analysis.wording import told_apart
from buglab.trace.events import Clear
from buglab.trace.sites import Site


def norm_difference(a: Step, b: Step, tolerance: float) -> Difference | None:
    norms = {"the gradient norm that the optimizer got": (a.grad_norm, b.grad_norm)}
    if len(a.clips) == len(b.clips) == 1 and gap(a.grad_norm, b.grad_norm) <= max(tolerance, 1e-5):
        norms["the gradient norm before the clip"] = a.clips[0].before, b.clips[0].before
    detail = max(norms, key=lambda name: gap(*norms[name]))
    if gap(*norms[detail]) <= tolerance:
        return None
    sites = _telling_site(a, b), _telling_site(b, a)
    return between(a.number, Cause.GRADIENT, detail, told_apart(*norms[detail]), sites)


def handling_difference(old: Run, new: Run, a: Step, b: Step) -> Difference | None:
    """From the order of the calls, so it holds however far the weights have drifted."""
    if len(a.updates) * len(b.updates) > 1 or a.updates[0].edited or b.updates[0].edited:
        return None
    states = _state(old.ledger.use_of(a.updates[0])), _state(new.ledger.use_of(b.updates[0]))
    if states[0] == states[1]:
        return None
    sites = _telling_site(a, b), _telling_site(b, a)
    return between(a.number, Cause.GRADIENT, "what the update used", states, sites)


def _state(use: Use) -> str:
    if use.piled or use.repeated:
        return "a gradient that was used before"
    if use.scaled and use.update.scale is None:
        return "a scaled gradient"
    return "a fresh gradient" if use.sources else "no gradient"


def _telling_site(step: Step, other: Step) -> Site | None:
    """The call that the other side lacks, or makes at another moment."""
    if not step.grad_norm or any(backward.held for backward in other.backwards[:1]):
        clears = [event for event in step.events if isinstance(event, Clear) and event.stack]
        return site_of(*clears, *reversed(step.backwards), *step.updates)
    made = [side.backwards[-1].norm if side.backwards else None for side in (step, other)]
    clips = step.clips if made[0] == made[1] else []
    return site_of(*clips, *reversed(step.backwards), *step.updates)
