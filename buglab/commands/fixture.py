"""What the pytest plugin's fixture gives a test."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from buglab.commands.check import check_target
from buglab.commands.details import Severity
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.commands.presenting import shown_path
from buglab.commands.record import record_target
from buglab.commands.results import CheckResult, DiffResult, Result
from buglab.commands.targets import Named, baseline_path, resolve
from buglab.errors import BuglabError, UsageError
from buglab.execution.runner import Runner
from buglab.experiment.options import RunOptions

UPDATE_FLAG = "--buglab-update"

__tracebackhide__ = True


class Gate:
    """`tell` is given each result that passes and has more to say, for pytest's summary."""

    def __init__(
        self,
        runner: Runner,
        root: Path,
        baselines: Iterator[Path],
        update: bool,
        tell: Callable[[Result], None],
    ) -> None:
        self._runner, self._root, self._baselines = runner, root, baselines
        self._update, self._tell = update, tell

    def assert_clean(
        self,
        target: Named,
        *,
        args: Sequence[str] = (),
        steps: int | None = None,
        timeout: float | None = None,
        ignore: Sequence[str] = (),
        fail_on: Severity = "warning",
        resume_args: Sequence[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        compile: bool = False,
        threads: int | None = None,
        device: str | None = None,
        nproc: int | None = None,
        short: bool = False,
        as_gpu: bool = False,
        fix: bool = False,
        diff: bool = False,
    ) -> CheckResult:
        """Fail unless `buglab.check` is clean. `out` is a path from pytest's root directory."""
        with _OwnFramesHidden():
            options = RunOptions(steps, timeout, compile, threads, device, nproc, short, as_gpu)
            resolved = resolve(self._locate(target), args)
            page = None if out is None else Path(shown_path(self._root / out))
            result = check_target(
                resolved,
                options,
                ignore=ignore,
                fail_on=fail_on,
                resume_args=resume_args,
                page=page,
                fix=fix,
                diff=diff,
                runner=self._runner,
            )
        if not result.clean:
            raise AssertionError(str(result))
        if any(
            (result.findings, result.fixes, result.suppressed, result.not_reached, result.notes)
        ):
            self._tell(result)
        return result

    def assert_same(
        self,
        old: Named,
        new: Named | None = None,
        *,
        args: Sequence[str] | None = None,
        old_args: Sequence[str] | None = None,
        new_args: Sequence[str] | None = None,
        against: str | None = None,
        blame: bool = False,
        steps: int | None = None,
        timeout: float | None = None,
        exact: bool = False,
        ignore: Sequence[str] = (),
        compile: bool = False,
        threads: int | None = None,
        device: str | None = None,
        nproc: int | None = None,
        short: bool = False,
        as_gpu: bool = False,
        old_nproc: int | None = None,
    ) -> DiffResult:
        """Fail unless `buglab.diff` finds no difference."""
        with _OwnFramesHidden():
            sides = resolve_sides(
                self._locate(old),
                None if new is None else self._locate(new),
                RunOptions(steps, timeout, compile, threads, device, nproc, short, as_gpu),
                args=args,
                old_args=old_args,
                new_args=new_args,
                against=against,
                old_nproc=old_nproc,
            )
            result = diff_sides(
                *sides, exact=exact, ignore=ignore, blame=blame, runner=self._runner
            )
        return self._require_same(result)

    def assert_matches_baseline(
        self,
        target: Named,
        *,
        baseline: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        new_args: Sequence[str] | None = None,
        steps: int | None = None,
        timeout: float | None = None,
        exact: bool = False,
        ignore: Sequence[str] = (),
        compile: bool = False,
        threads: int | None = None,
        device: str | None = None,
        nproc: int | None = None,
        short: bool = False,
        as_gpu: bool = False,
    ) -> None:
        """Fail unless the loop trains as it did when `pytest --buglab-update` last ran.

        `new_args` are added when comparing, and not when recording.
        """
        path = Path(shown_path(self._root / (baseline or next(self._baselines))))
        located, runner = self._locate(target), self._runner
        with _OwnFramesHidden():
            options = RunOptions(steps, timeout, compile, threads, device, nproc, short, as_gpu)
            if self._update:
                self._tell(record_target(resolve(located, args), path, options, runner=runner))
                return
            if not path.exists():
                raise AssertionError(
                    f"there is no baseline {path}; `pytest {UPDATE_FLAG}` writes it"
                )
            if baseline_path(path) is None:
                raise UsageError(f"{path} is not a baseline")
            sides = resolve_sides(path, located, options, args=args, new_args=new_args)
            result = diff_sides(*sides, exact=exact, ignore=ignore, runner=runner)
        self._require_same(result, f"\n\nIf the change is intended, run `pytest {UPDATE_FLAG}`.")

    def _require_same(self, result: DiffResult, advice: str = "") -> DiffResult:
        if not result.same:
            raise AssertionError(f"{result}{advice}")
        remarks = result.findings, result.suppressed, result.uncompared, result.notes
        if result.rounding_from is not None or result.unexercised or any(remarks):
            self._tell(result)
        return result

    def _locate(self, target: Named) -> Named:
        """So that a test passes from whichever folder pytest was started in."""
        if isinstance(target, str | os.PathLike) and not os.path.exists(target):
            from_root = self._root / target
            if from_root.exists():
                return shown_path(from_root)
        return target


class _OwnFramesHidden:
    """Keeps buglab's own frames out of the test's failure."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, BuglabError):
            raise error.with_traceback(None) from None
