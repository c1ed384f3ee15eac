"""Run `buglab orderings`: each loop's reference, its orders, and the mutants that match them."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future

from buglab.analysis.run import Run
from buglab.errors import CannotJudge, UsageError
from buglab.execution.runner import Runner
from buglab.experiment.runs import LiveRun, require_completed
from buglab.experiment.scrub import portable_run
from buglab.lab.plan import LOOPS, Request, Subject, command_line, subjects_of
from buglab.lab.references import PendingReferences, References
from buglab.mutation.generate import generate
from buglab.mutation.mutant import Mutant
from buglab.orderings.block import Block, Layout, find_block
from buglab.orderings.orders import Order, proven_prefix, search
from buglab.orderings.results import Behaviour, LoopOrderings, Orderings
from buglab.orderings.sorter import Sorter, summarise
from buglab.source.script import Script
from buglab.trace.model import Trace
from buglab.version import VERSION

DEFAULT_LOOPS = ("amp", "spiral")
_GLANCE_STEPS = 3

Progress = Callable[[int, int], None]  # orders judged, and orders in all


def judge_orders(
    request: Request,
    runner: Runner,
    statements: Sequence[str] = (),
    progress: Progress = lambda done, total: None,
    *,
    prune: bool = True,
) -> Orderings:
    began = time.monotonic()
    subjects = _subjects(request, runner)
    for subject in subjects if not statements else ():
        _refuse_early(subject, request, runner)
    waiting = [PendingReferences(subject, request, runner) for subject in subjects]
    firsts = [_of_one_process(pending.wait_for_first()) for pending in waiting]
    blocks = [
        find_block(Script(subject.target.project.root, first), statements)
        for subject, first in zip(subjects, firsts, strict=True)
    ]
    done, total = 0, sum(math.factorial(len(block.units)) for block in blocks)

    def advance(orders: int) -> None:
        nonlocal done
        progress(done := done + orders, total)

    results = Orderings(command=_command(request, statements))
    for pending, first, block in zip(waiting, firsts, blocks, strict=True):
        results.add(_Study(pending.finish(), block, request, runner).run(advance, prune))
        results.environment |= first.trace.environment
    results.environment["buglab"] = VERSION
    results.seconds = round(time.monotonic() - began, 1)
    return results


class _Study:
    def __init__(self, references: References, block: Block, request: Request, runner: Runner):
        self._references, self._block = references, block
        self._request, self._runner = request, runner
        self._layout, self._sorter = Layout(block), Sorter(references, block.units)

    def run(self, advance: Callable[[int], None], prune: bool) -> LoopOrderings:
        references, size = self._references, len(self._block.units)
        mutants = mutants_of_step(references, self._block)
        orders = orders_among(mutants, self._block, self._layout)
        jobs = {each.name: self._submit(each.files) for each in mutants if each.name not in orders}
        prefix_of = self._prefix_of if prune else lambda order, trace: None
        for leaf, trace in search(size, self._submit_order, prefix_of):
            behaviour = self._sorter.add(leaf, self._run_of(trace))
            if leaf.order == tuple(range(size)):
                self._check_as_written(behaviour)
            advance(leaf.size)
        for mutant in mutants:
            if mutant.name in orders:
                self._sorter.class_of(orders[mutant.name]).mutants.append(mutant.name)
                continue
            dormant = bool(mutant.entry.dormant(references.runs[0]))
            equal = self._sorter.match(self._run_of(jobs.pop(mutant.name).result()), dormant)
            # A mistake that happens to change nothing here is not listed as a valid order.
            if equal and (equal.verdict != "equivalent" or mutant.entry.group == "control"):
                equal.mutants.append(mutant.name)
        return summarise(references, self._block, self._layout, self._sorter)

    def _run_of(self, trace: Trace) -> Run:
        return portable_run(trace, self._references.subject.target)

    def _check_as_written(self, behaviour: Behaviour) -> None:
        if self._references.noise.first is None and behaviour.verdict != "equivalent":
            raise CannotJudge(
                f"{self._references.subject.target.label} did not repeat: run once more as "
                f"written, it was {behaviour.verdict}. {behaviour.error or behaviour.sentence}"
            )

    def _submit_order(self, order: Order) -> Future[Trace]:
        name, written = self._block.file.name, self._layout.write(order)
        return self._submit({name: written.data}, tuple((name, line) for line in written.witnesses))

    def _prefix_of(self, order: Order, trace: Trace) -> int | None:
        slots = [f"{self._block.file.name}:{line}" for line in self._layout.write(order).witnesses]
        return proven_prefix(trace, slots, repeats=self._references.noise.first is None)

    def _submit(
        self, files: Mapping[str, bytes], witnesses: tuple[tuple[str, int], ...] = ()
    ) -> Future[Trace]:
        job = self._references.first.variant_job(files, witnesses)
        timeout = self._request.options.timeout or job.timeout
        # Counts of graphs decide about memory, so the slower count of bytes is left out.
        return self._runner.submit(dataclasses.replace(job, measure_memory=False, timeout=timeout))


def _subjects(request: Request, runner: Runner) -> list[Subject]:
    if request.target is not None:
        return subjects_of(request, runner.gpus())
    names = dict.fromkeys(request.loops or DEFAULT_LOOPS)
    if several := [name for name in names if LOOPS[name].nproc]:
        raise UsageError(f"{several[0]} runs as several ranks, and `orderings` judges one process")
    found = subjects_of(Request(loops=tuple(names), devices=("cpu",)), runner.gpus())
    by_name = {subject.name: subject for subject in found if subject.precision != "bf16"}
    return [by_name[name] for name in names]  # fp16, where the loop has it


def _of_one_process(run: Run) -> Run:
    """Refuse a distributed run: orders are grouped by one trace, which would miss other ranks."""
    if run.trace.peers:
        raise CannotJudge(
            f"{run.trace.setup.target} runs as {len(run.ranks)} ranks, and `orderings` judges one "
            "process; run it as a single rank, or use `buglab run`"
        )
    return run


def _refuse_early(subject: Subject, request: Request, runner: Runner) -> None:
    """A few updates are enough to see that a step has too many statements."""
    if subject.loop is not None:
        return
    steps = min(request.options.steps or _GLANCE_STEPS, _GLANCE_STEPS)
    run = LiveRun(dataclasses.replace(request.reference_job(subject), max_steps=steps), runner).run
    require_completed(run, subject.target.label)
    _of_one_process(run)
    with contextlib.suppress(CannotJudge):  # the whole run may show more
        find_block(Script(subject.target.project.root, run))


def _command(request: Request, statements: Sequence[str]) -> str:
    return command_line(
        "orderings",
        request.target,
        ("--loop", ",".join(request.loops)),
        ("--statements", ",".join(statements)),
        ("--steps", request.options.steps),
        ("--nproc", request.options.nproc),
    )


def mutants_of_step(references: References, block: Block) -> list[Mutant]:
    """The mutants that edit one of the moving statements, and need no set-up patch."""
    if references.noise.first is not None:
        return []  # nothing could be shown to equal them
    reference, file = references.runs[0], block.file
    places = {
        (file.name, line)
        for unit in block.units
        for line in range(file.start(unit.statements[0])[0], file.end(unit.statements[-1])[0] + 1)
    }
    stacks = {id(event.stack): event.stack for event in reference.trace.events}.values()
    in_helpers = {
        (stack[-1].file, stack[-1].line)
        for stack in stacks
        if any((site.file, site.line) in places for site in stack)
    }
    return [
        mutant
        for mutant in generate(references.first)
        if mutant.site
        and not mutant.setup
        and (mutant.site.file, mutant.site.line) in places | in_helpers
    ]


def orders_among(mutants: Iterable[Mutant], block: Block, layout: Layout) -> dict[str, Order]:
    """Map each mutant whose source equals an order's to that order. These need no further run."""
    size, by_source = len(block.units), {}
    for index, to in itertools.permutations(range(size), 2):
        order = [other for other in range(size) if other != index]
        order.insert(to, index)
        by_source[layout.write(tuple(order)).data] = tuple(order)
    return {
        mutant.name: by_source[source]
        for mutant in mutants
        if list(mutant.files) == [block.file.name]
        and (source := mutant.files[block.file.name]) in by_source
    }
