from buglab.analysis.rules import apply_rules
from buglab.analysis.run import Run
from buglab.commands.check import _FIX_EXISTS


def find(run):
    """What the rules find. A rule that raises fails the test."""
    results = apply_rules(run)
    for error in results.failures.values():
        raise error
    return results.findings


def caveats(result):
    """A check's notes, without the pointer to `--fix` that comes with any finding."""
    return [note for note in result.notes if note != _FIX_EXISTS]


def rules_found(trace):
    """The rules that a finished run breaks."""
    assert (trace.outcome.status, trace.notes) == ("finished", []), trace.outcome.traceback
    return [finding.rule for finding in find(Run(trace))]
