from buglab.analysis.run import Run
from buglab.rules import apply_rules


def find(run):
    """What the rules find. A rule that raises fails the test."""
    results = apply_rules(run)
    for error in results.failures.values():
        raise error
    return results.findings


def rules_found(trace):
    """The rules that a finished run breaks."""
    assert (trace.outcome.status, trace.notes) == ("finished", []), trace.outcome.traceback
    return [finding.rule for finding in find(Run(trace))]
