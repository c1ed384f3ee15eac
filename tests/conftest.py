import contextlib
import json
import os
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from plain_runs import plain_runs

from buglab.cli import main
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.experiment import runs
from buglab.experiment.inspection import inspect

# Tests run side by side, and their scripts are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """One fork server for the whole session, so that torch is imported once."""
    (script := tmp_path_factory.mktemp("first") / "train.py").touch()
    with LocalRunner() as shared:
        # Start it now, or it would keep the environment of whichever test came first.
        shared.run(Job(script_target(script)))
        yield shared


@pytest.fixture(scope="session")
def kernel_offers(runner, tmp_path_factory):
    """Which values of BUGLAB_ISOLATION this machine can honour."""
    script = tmp_path_factory.mktemp("kernel") / "train.py"
    script.write_text("print('volatile' in open('/proc/self/mounts').read())")
    offered = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(script.parent)
        for level in ("overlay", "landlock"):
            patch.setenv("BUGLAB_ISOLATION", level)
            trace = runner.run(Job(script_target(script)))
            if not trace.notes and (level == "landlock" or trace.output == "True\n"):
                offered.add(level)
    return offered


@pytest.fixture(params=["overlay", "landlock"])
def isolation(request, kernel_offers, monkeypatch):
    """Runs a test's jobs under overlays, and then as where namespaces are refused."""
    if request.param not in kernel_offers:
        pytest.skip(f"this kernel offers no {request.param}")
    monkeypatch.setenv("BUGLAB_ISOLATION", request.param)
    return request.param


@pytest.fixture
def run_commands_on(monkeypatch):
    """Make the commands that this process runs use the given runner, and not start their own."""
    return lambda runner: monkeypatch.setattr(
        runs, "LocalRunner", lambda workers: contextlib.nullcontext(runner)
    )


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """The real command line, in this process. Give it a runner with `run_commands_on`."""
    return lambda *words: Done(main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def write_script(tmp_path):
    def write(source, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def trace_of(runner, write_script, tmp_path, monkeypatch):
    """Run source text as `train.py` in a temporary project. Options are those of `Job`."""
    monkeypatch.chdir(tmp_path)

    def run(source, name="train.py", args=(), **options):
        return runner.run(Job(script_target(write_script(source, name), args), **options))

    return run


@pytest.fixture
def inspected_trace_of(runner, write_script, tmp_path, monkeypatch):
    """As `trace_of`, with all that `check` gives its rules: the inspection run's evidence too."""
    monkeypatch.chdir(tmp_path)

    def run(source, args=(), **options):
        target = script_target(write_script(source), args)
        main = runs.LiveRun(Job(target, experiments=True, **options), runner)
        inspect(main, main.run)
        return main.run.trace

    return run


@pytest.fixture(scope="session")
def run_plainly(tmp_path_factory):
    """Run a script on the CPU with no probe, and return what it printed."""
    with plain_runs(tmp_path_factory.mktemp("plain")) as run:
        yield run


@pytest.fixture
def unchanged_trace_of(trace_of, run_plainly, tmp_path):
    """As `trace_of`, and asserts that the script prints and warns as it does with no probe."""

    def run(source, args=(), notes=(), **options):
        trace = trace_of(source, args=args, device="cpu", **options)
        assert trace.outcome.status == "finished", trace.outcome.traceback
        assert trace.notes == list(notes)
        assert trace.output.strip(), "the script must print something to compare"
        assert trace.output == run_plainly(tmp_path / "train.py", args)
        return trace

    return run


@pytest.fixture(scope="module")
def open_page():
    """Opens a file with no network, and fails on any error in the console or any request."""
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser"),
            args=["--disable-background-networking"],
        )

        def open_(path, anchor="", **options):
            page = browser.new_context(offline=True, **options).new_page()
            page.set_default_timeout(120_000)
            page.on("pageerror", problems.append)
            page.on("console", lambda m: m.type == "error" and problems.append(m.text))
            page.on("request", lambda r: r.url.startswith("file:") or problems.append(r.url))
            page.goto(path.as_uri() + anchor)
            return page

        yield open_
    assert problems == []


def _is_on_gpu(report):
    # Not the keywords: those also hold every name and parameter, and some of those say "cuda".
    return ("device", "cuda") in getattr(report, "user_properties", ())


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` must not import the other tests, whose libraries a GPU machine may lack."""
    is_other = collection_path.parent == Path(__file__).parent and collection_path.name != "cuda"
    return (config.option.markexpr == "cuda" and is_other) or None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):
            item.user_properties.append(("device", "cuda"))


def pytest_terminal_summary(terminalreporter):
    """Skipped tests look like success, so say how many met a GPU."""

    def reports(*outcomes):
        found = (report for name in outcomes for report in terminalreporter.stats.get(name, ()))
        return [report for report in found if _is_on_gpu(report)]

    ran = sum(report.when == "call" for report in reports("passed", "failed"))
    total = len({report.nodeid for report in reports("passed", "failed", "error", "skipped")})
    if total:
        reasons = {report.longrepr[2].removeprefix("Skipped: ") for report in reports("skipped")}
        why = f" ({'; '.join(sorted(reasons))})" if reasons else ""
        terminalreporter.write_line(f"CUDA: {ran} of {total} tests really ran on a GPU{why}")
