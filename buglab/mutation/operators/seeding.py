"""Random generators that are seeded too late, on every epoch, or not at all."""

from functools import partial
from typing import Any

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.mutant import Change, Entry
from buglab.source.calls import calls_in, executed
from buglab.source.edits import Edit, Insert, NotApplicable, parse_line, replace, torch_at
from buglab.source.moves import beside, deletion, loop_edge, move
from buglab.source.roles import epoch_loop
from buglab.source.script import CallPath, Script, Span, distinct, sites_of, span_at
from buglab.source.syntax import imported_name
from buglab.trace.events import Backward, Seed, Update

_NAMES = {"torch": "torch", "numpy": "NumPy", "random": "`random`"}
# The generators that a script can make for itself, by library.
OWN_GENERATORS = {
    "numpy": ("numpy.random.default_rng", "numpy.random.RandomState"),
    "random": ("random.Random",),
}


def _seeds(script: Script, library: str) -> list[Seed]:
    return [seed for seed in script.run.of(Seed) if seed.library == library]


def _seeded_generators(path: CallPath, library: str) -> list[cst.Call]:
    makers = OWN_GENERATORS.get(library, ())
    return [c for c in calls_in(path) if c.args and imported_name(path.file, c) in makers]


def _seedings(script: Script, library: str) -> list[Span]:
    """Where the global generator is seeded, or else the script's own generators."""
    if not (seeds := _seeds(script, library)):
        own = [span_at(path) for path in executed(script) if _seeded_generators(path, library)]
        if own:
            return own
    return sites_of(script, seeds, f"the global generator of {_NAMES[library]} gets no seed")


def _first_seeding(script: Script, library: str) -> list[Span]:
    """One site for the library. Its edit deletes every seed, as one left over hides the bug."""
    return _seedings(script, library)[:1]


def _unseed(script: Script, _: Span, library: str) -> Change:
    edits: list[Edit] = []
    others = script.by_path(seed for seed in script.run.of(Seed) if seed.library != library)
    for span in _seedings(script, library):
        if not span.events:
            calls = _seeded_generators(span.path, library)
            edits += [replace(span.file, call, cst.Call(call.func)) for call in calls]
        elif library != "torch" and any(span.statements[0] is p.statement for p in others):
            raise NotApplicable("one call seeds several libraries")
        elif not _only_seeds(span.path):
            raise NotApplicable("the seed is set by a statement that does other work too")
        else:
            edits += deletion(script, span)
    return Change(edits)


def _only_seeds(path: CallPath) -> bool:
    return getattr(path.statement, "value", None) in path.frame.calls[:1]


def _model_built(script: Script) -> CallPath:
    """The outermost statement that builds the first trained model and ends before training."""
    first = next((each for each in script.run.of(Backward) if each.reached), None)
    training = script.locate(first) if first else None
    for cohort in script.run.trace.cohorts_in(first.reached if first else 0):
        built = script.resolve(cohort.built_at)
        if built and training and built.precedes(training):
            return built.up_to(built.shared(training))
    raise NotApplicable("the run shows no model being built before training")


def _seed_before_model(script: Script) -> list[Span]:
    built = _model_built(script)
    paths = script.by_path(_seeds(script, "torch"))
    seed = next((path for path in reversed(paths) if path.precedes(built)), None)
    if seed is None or not _only_seeds(seed):
        raise NotApplicable("no separate statement seeds torch before the model is built")
    caller = seed.up_to(seed.shared(built))
    path = caller if isinstance(caller.statement, cst.Expr) else seed  # a helper moves whole
    return [span_at(path, paths[seed])]


def _seed_late(script: Script, span: Span) -> Change:
    built = _model_built(script)
    return Change(move(script, span, beside(built, [len(built.levels) - 1], after=True)))


def _without_seed(name: str, library: str, **fields: Any) -> Entry:
    unused = f"nothing in the run depends on the seed that {_NAMES[library]} is given"
    find, edit = partial(_first_seeding, library=library), partial(_unseed, library=library)
    return Entry(name, find=find, edit=edit, dormant=lambda run: unused, unseeded=True, **fields)


def _epoch_starts(script: Script) -> list[Span]:
    spans, refusal = [], "no statement updates the weights"
    seeds = script.by_path(_seeds(script, "torch"))
    for update, updates in script.by_path(script.run.of(Update)).items():
        try:
            loop = epoch_loop(script, update, updates)
        except NotApplicable as error:
            refusal = str(error)
            continue
        if any(loop in seed.shared_loops(update) for seed in seeds):
            refusal = "the script already seeds torch within each epoch"
            continue
        start = loop_edge(update, loop, after=False).path
        spans.append(span_at(start, updates))
    return distinct(spans, refusal)


def _reseed(script: Script, span: Span) -> Change:
    file, statement = span.file, span.statements[0]
    own = (seed.value for seed in _seeds(script, "torch"))
    torch, imports = torch_at(file, statement)
    line = parse_line(file, f"{torch}.manual_seed({next(own, 0) or 0})")
    return Change([*imports, Insert(file, statement, [line])])


def _nothing_is_drawn(run: Run) -> str | None:
    if len({forward.rng for forward in run.training}) != 1:
        return None
    return "training draws no random numbers from torch's global generator"


ENTRIES = (
    _without_seed(
        "seed-missing",
        "torch",
        loops=("onecycle",),
        what="`torch.manual_seed` is deleted.",
        why="Each process starts torch's generator from another state, and initial weights, "
        "shuffling and dropout all draw from it.",
        fix="Call `torch.manual_seed` before any random number is drawn.",
        example="""
            -torch.manual_seed(0)
        """,
    ),
    Entry(
        "seed-after-model",
        loops=("onecycle",),
        what="torch is seeded after the model is built.",
        why="A layer draws its initial weights in its constructor, so a later seed misses them.",
        fix="Seed before building the model.",
        find=_seed_before_model,
        edit=_seed_late,
        dormant=lambda run: "the initial weights do not depend on this seed",
        unseeded=True,
        example="""
            -torch.manual_seed(1)
             model = nn.Linear(4, 3)
            +torch.manual_seed(1)
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """,
    ),
    _without_seed(
        "numpy-unseeded",
        "numpy",
        loops=("regression",),
        what="NumPy gets no seed.",
        why="`torch.manual_seed` does not reach NumPy's generators.",
        fix="Call `np.random.seed`, and give a seed to each `default_rng`.",
        example="""
             import numpy as np
            -np.random.seed(0)
             loader = [loader[index] for index in np.random.permutation(len(loader))]
        """,
    ),
    _without_seed(
        "random-unseeded",
        "random",
        loops=("regression",),
        what="Python's `random` gets no seed.",
        why="`torch.manual_seed` does not reach the standard library's generator.",
        fix="Call `random.seed`.",
        example="""
             import random
            -random.seed(0)
             random.shuffle(loader)
        """,
    ),
    Entry(
        "seed-reset-each-epoch",
        loops=("onecycle",),
        what="torch is given the same seed at the start of every epoch.",
        why="Every epoch then has the same order of batches and the same dropout masks.",
        fix="Seed once, before the model is built. Give other code a `torch.Generator` of its own.",
        find=_epoch_starts,
        edit=_reseed,
        dormant=_nothing_is_drawn,
        example="""
             for epoch in range(2):
            +    torch.manual_seed(0)
                 for x, y in loader:
                     optimizer.zero_grad()
                     criterion(model(x), y).backward()
                     optimizer.step()
        """,
    ),
)
