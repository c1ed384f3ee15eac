"""Runs the user's test command on the unmutated code first, and then on each mutant."""

import contextlib
import errno
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path

from buglab.errors import CannotJudge, UsageError
from buglab.execution.defaults import DEFAULT_TIMEOUT
from buglab.execution.hardware import usable_cores
from buglab.execution.isolation.plan import CannotMount, WriteRefused
from buglab.execution.job import digest
from buglab.execution.runner import Cancelled
from buglab.execution.target import Target
from buglab.lab.job_store import FOLDER
from buglab.mutation.mutant import Mutant
from buglab.output_files import write_files
from buglab.suite.layout import Layout
from buglab.suite.score import CAUGHT, MISSED, NOT_JUDGED, NOT_REACHED, TIMEOUT
from buglab.suite.workspace import Attempt, Variant, Workspace

_LEAST_TIMEOUT = 20.0
_TIME_FACTOR = 5


@dataclass(frozen=True)
class Outcome:
    """What the tests did on one mutant."""

    status: str
    output: str


class OutcomeStore:
    """Keeps outcomes for `--resume`, among the stored jobs, which a fresh run removes first."""

    def __init__(self, folder: Path, conditions: str) -> None:
        self._folder, self._conditions = folder, conditions

    def read(self, mutant: Mutant) -> Outcome | None:
        try:
            return Outcome(**json.loads(self._path(mutant).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def keep(self, mutant: Mutant, outcome: Outcome) -> None:
        if outcome.status in (CAUGHT, MISSED, NOT_REACHED):  # the others may not repeat
            with contextlib.suppress(UsageError):  # then it is only run again
                write_files({self._path(mutant): json.dumps(asdict(outcome))})

    def _path(self, mutant: Mutant) -> Path:
        files = sorted(mutant.files.items()), sorted(mutant.setup.items())
        key = digest(repr((self._conditions, files, mutant.witnesses)).encode())
        return self._folder / f"tests-{key}.json"


class Suite:
    """Creating one runs the command on the unmutated code, and raises unless that passes."""

    def __init__(
        self, command: str, target: Target, out: Path, jobs: int, timeout: float | None = None
    ) -> None:
        self._command, self._target, self._jobs = command, target, jobs
        self._layout = Layout(target, out)
        self._store = OutcomeStore(out / FOLDER, f"{command}\n{self._layout.fingerprint()}")
        self._stopping = threading.Event()
        self.reused = 0
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._runs_in_place = self._can_mount = True
        self._clean_copy: Attempt | None = None
        self._lock = threading.Lock()
        with self._threads() as threads:
            clean = threads.submit(self._run_clean).result()
        self.notes = clean.notes
        crowding = max(1, jobs / usable_cores())
        derived = max(_LEAST_TIMEOUT, _TIME_FACTOR * crowding * clean.seconds)
        self._timeout = min(derived, timeout or derived)

    def judge(
        self, mutants: Sequence[Mutant], progress: Callable[[int, int], None] = lambda *_: None
    ) -> list[Outcome]:
        outcomes = {i: kept for i, m in enumerate(mutants) if (kept := self._store.read(m))}
        self.reused = len(outcomes)
        waiting = {i: mutant for i, mutant in enumerate(mutants) if i not in outcomes}
        with self._threads() as threads:
            # Submit the set-up runs first, so that no thread waits for one that has not started.
            setups: dict[object, Future[Attempt]] = {}
            for mutant in waiting.values():
                if mutant.setup and _setup_of(mutant) not in setups:
                    setups[_setup_of(mutant)] = threads.submit(self._attempt, Variant(mutant.setup))
            futures = {
                threads.submit(self._outcome, mutant, setups.get(_setup_of(mutant))): index
                for index, mutant in waiting.items()
            }
            progress(len(outcomes), len(mutants))
            for future in as_completed(futures):
                index = futures[future]
                outcomes[index] = future.result()
                self._store.keep(mutants[index], outcomes[index])
                progress(len(outcomes), len(mutants))
        return [outcomes[index] for index in range(len(mutants))]

    def _outcome(self, mutant: Mutant, setup: Future[Attempt] | None) -> Outcome:
        if setup is not None and (alone := setup.result()).code != 0:
            why = f"with its set-up alone, the command {self._ending(alone)}"
            return _explained(TIMEOUT if alone.code is None else NOT_JUDGED, why, alone)
        run = self._attempt(Variant(mutant.files, mutant.witnesses))
        if run.code is None:
            return _explained(TIMEOUT, f"the command {self._ending(run)}", run)
        if not run.reached:
            # That is no proof yet, because `python -I` and others do not load the hook.
            again = self._attempt(Variant(mutant.files, mutant.witnesses, marks_on_disk=True))
            if not again.reached and again.code == run.code:
                why = f"the mutated code never ran, and the command {self._ending(run)}"
                return _explained(NOT_REACHED, why, run)
            if not again.reached:
                why = (
                    "it is unknown whether the mutated code ran: adding a marker changes the result"
                )
                return _explained(NOT_JUDGED, why, run)
        return Outcome(MISSED if run.code == 0 else CAUGHT, run.output)

    def _run_clean(self) -> Attempt:
        """Run the unmutated code, in place if it passes there. A copy allows some other tests."""
        clean = self._attempt_in_place(Variant())
        if clean is not None and not clean.code:
            return self._required_to_pass(clean)
        self._runs_in_place = False
        return self._run_clean_copy()

    def _run_clean_copy(self) -> Attempt:
        with self._lock:
            self._clean_copy = self._clean_copy or self._attempt_in_copy(Variant())
            return self._required_to_pass(self._clean_copy)

    def _required_to_pass(self, clean: Attempt) -> Attempt:
        if clean.code != 0:
            advice = "; raise --timeout" if clean.code is None else ""
            raise CannotJudge(
                f"the tests must pass on the unmutated code, but `{self._command}` "
                f"{self._ending(clean)}{advice}\n{clean.output}".rstrip()
            )
        return clean

    def _attempt(self, variant: Variant) -> Attempt:
        if self._runs_in_place and (run := self._attempt_in_place(variant)):
            return run
        self._run_clean_copy()  # or a failure could be the copy's doing
        return self._attempt_in_copy(variant)

    def _attempt_in_place(self, variant: Variant) -> Attempt | None:
        """None if there are no overlays, or if they got in the way of the tests."""
        with contextlib.suppress(CannotMount, WriteRefused):
            run = self._run(variant, None, overlays=True)
            # An overlay cannot rename a folder that was there before, or a temporary file into it.
            return None if run.code and os.strerror(errno.EXDEV) in run.output else run
        return None

    def _attempt_in_copy(self, variant: Variant) -> Attempt:
        if self._can_mount:  # overlays still make the writes outside the copy private
            with contextlib.suppress(CannotMount):
                return self._run(variant, self._layout, overlays=True)
            self._can_mount = False
        return self._run(variant, self._layout, overlays=False)

    def _run(self, variant: Variant, layout: Layout | None, *, overlays: bool) -> Attempt:
        should_stop = self._stopping.is_set
        with Workspace(self._target, layout) as workspace:
            run = workspace.run(
                self._command, variant, self._timeout, should_stop, overlays=overlays
            )
        if should_stop():
            raise Cancelled
        return run

    def _ending(self, run: Attempt) -> str:
        if run.code is None:
            return f"did not end within {self._timeout:.3g} s"
        return f"exited with code {run.code}" if run.code else "passed"

    @contextlib.contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        """Run the tests in threads, which Ctrl-C does not interrupt, so that each cleans up."""
        threads = ThreadPoolExecutor(self._jobs, "buglab-tests")
        try:
            yield threads
        except BaseException:
            self._stopping.set()
            raise
        finally:
            threads.shutdown(cancel_futures=True)


def _setup_of(mutant: Mutant) -> object:
    return tuple(sorted(mutant.setup.items()))


def _explained(status: str, why: str, run: Attempt) -> Outcome:
    return Outcome(status, f"{why}\n{run.output}".rstrip())
