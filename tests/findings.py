from buglab.analysis.rules import apply_rules


def find(run):
    """What the rules find. A rule that raises fails the test."""
    results = apply_rules(run)
    for error in results.failures.values():
        raise error
    return results.findings
