"""A clip, a schedule or a switch of mode that is set up, and then does nothing."""

import libcst as cst

from buglab.mutation.change import Change, NotApplicable
from buglab.mutation.entry import Entry
from buglab.mutation.moving.rename_for_scope import Carrier
from buglab.mutation.moving.slots import beside
from buglab.mutation.operators import modes
from buglab.mutation.operators.call_parts import argument, unused_name
from buglab.mutation.operators.clipping import clips, never_binds
from buglab.mutation.operators.loop_levels import batch_loops
from buglab.mutation.operators.scheduling import rate_never_moves, schedule_steps
from buglab.source.edits import Insert, parse_line, replace
from buglab.source.names import called_name, dotted, receiver
from buglab.source.place import Span
from buglab.source.roles import delete, distinct, sites_of
from buglab.source.script import Script
from buglab.trace.events import Clip, ModeSet, Update

_TRAIN_MODE = next(entry for entry in modes.ENTRIES if entry.name == "train-mode-missing")


def _clip_calls(script: Script) -> list[Span]:
    return sites_of(script, script.run.of(Clip), "no statement clips the gradients")


def _spend_generator(script: Script, span: Span) -> Change:
    file, place = span.file, span.place
    given = (argument(call, "parameters", 0) for call in place.frame.calls)
    listing = next((a.value for a in given if a and called_name(a.value) == "parameters"), None)
    if listing is None or not dotted(receiver(listing)):
        raise NotApplicable("the clip is not given a call of `parameters()`")
    own_frame = len(place.frames) - 1
    loops = [depth for depth in place.loops if place.levels[depth].frame == own_frame]
    refusal = NotApplicable("the clip's function has no loop, so each call makes a new generator")
    for slot in beside(place, loops, after=False):
        try:
            carried = Carrier(place, slot).carry(listing)
        except NotApplicable as error:
            refusal = error
            continue
        name = unused_name(file, "parameters")
        line = parse_line(file, f"{name} = {file.code(carried)}")
        made = Insert(file, slot.place.statement, [line], witnessed=False)
        return Change([made, replace(file, listing, cst.Name(name))])
    raise refusal


def _restorations(script: Script) -> list[Span]:
    """The calls of `train()` that follow an `eval()` within the batch loop."""
    updates = script.places(script.run.of(Update))
    loops = {place: batch_loops(script, place, own)[-1:] for place, own in updates.items()}

    def restores(span: Span) -> bool:
        switches = (e for e in span.events if isinstance(e, ModeSet) and e.training)
        return any(
            any(set(loop) & set(place.shared_loops(update)) for update, loop in loops.items())
            and any(map(follows_eval, own))
            for place, own in script.places(switches).items()
        )

    def follows_eval(switch: ModeSet) -> bool:
        earlier = (each for each in script.before(switch, ModeSet) if each.model == switch.model)
        return not next(earlier, switch).training

    spans = filter(restores, modes.mode_switches(script, training=True))
    return distinct(spans, "no validation within the batch loop is followed by `train()`")


ENTRIES = (
    Entry(
        "clip-missing",
        "further",
        what="The clip is deleted.",
        why="Nothing limits the gradient that the optimizer is given.",
        fix="Clip after the last `backward` and before `step`.",
        find=clips,
        edit=delete,
        dormant=never_binds,
        example="""
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
            -    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                 optimizer.step()
        """,
    ),
    Entry(
        "clip-spent-generator",
        "further",
        what="The clip is given a `parameters()` generator that was made once, above the loop.",
        why="The first clip uses the generator up, and every later one finds no parameters.",
        fix="Call `model.parameters()` in the clip itself, or keep `list(model.parameters())`.",
        find=_clip_calls,
        edit=_spend_generator,
        dormant=never_binds,
        example="""
            +parameters = model.parameters()
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
            -    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            +    nn.utils.clip_grad_norm_(parameters, 1.0)
                 optimizer.step()
        """,
    ),
    Entry(
        "scheduler-never-stepped",
        "further",
        what="The schedule's step is deleted.",
        why="Building a scheduler sets its first rate, and only its `step` sets another.",
        fix="Call `scheduler.step()` after each update or each epoch, as the schedule was sized.",
        find=schedule_steps,
        edit=delete,
        dormant=rate_never_moves,
        example="""
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
                 optimizer.step()
            -    scheduler.step()
        """,
    ),
    Entry(
        "eval-mode-left-on",
        "further",
        what="The `train()` that follows a validation within the batch loop is deleted.",
        why="The mode persists, so the next batches train with dropout off and BatchNorm frozen.",
        fix="Call `model.train()` after every validation, not only at the start of an epoch.",
        find=_restorations,
        edit=_TRAIN_MODE.edit,
        dormant=_TRAIN_MODE.dormant,
        example="""
             model.train()
             for i, (x, y) in enumerate(loader):
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
                 optimizer.step()
                 if i % 2 == 0:
                     model.eval()
                     with torch.no_grad():
                         print([criterion(model(x), y).item() for x, y in val_loader])
            -        model.train()
        """,
    ),
)
