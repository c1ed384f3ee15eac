"""Run a script again, closely watched, to move findings from where they show to their origin."""

from dataclasses import replace

from buglab.analysis.findings import Finding
from buglab.analysis.rules import RuleResults
from buglab.experiment.runs import LiveRun
from buglab.trace.watch import Lineage


def traced_back(results: RuleResults, first: LiveRun) -> RuleResults:
    """A finding stays where it is if the second run does not get as far as its calls."""
    inquiries = [found.inquiry for found in results.findings if found.inquiry]
    sought = tuple(dict.fromkeys(call for inquiry in inquiries for call in inquiry.calls))
    if not sought:
        return results
    job = first.variant_job({}, seed=first.job.seed)
    job = replace(
        job,
        experiments=False,
        watch=replace(job.watch, origins=sought),
        max_steps=max(call.step for call in sought) + 2,
        timeout=min(job.timeout, first.job.timeout),
    )
    lineages = dict(enumerate(rank.lineage for rank in first.runner.submit(job).result().ranks))
    findings, failures = list(results.findings), dict(results.failures)
    for place, found in enumerate(findings):
        try:
            findings[place] = _moved(found, lineages.get(found.ranks[0]))
        except Exception as error:  # as for a rule: it is said, and costs no finding
            failures[found.rule] = error
    return replace(results, findings=findings, failures=failures)


def _moved(found: Finding, lineage: Lineage | None) -> Finding:
    routes = found.inquiry.answer(lineage) if found.inquiry and lineage else []
    if not routes:
        return found
    origin, *others = (route[-1] for route in routes)
    sites = {site.place: site for site in (*others, found.site, *found.related) if site}
    sites.pop(origin.place, None)
    seen = found.seen
    if found.site is not None and found.site.place != origin.place:
        seen += f"; a second run traced the data from {found.site.place} to this line"
    return replace(found, site=origin, seen=seen, related=tuple(sites.values()))
