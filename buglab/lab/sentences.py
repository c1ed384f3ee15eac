"""Put a row's verdict in a sentence, and choose the chart that shows it best."""

from buglab.analysis.wording import count, extent, figure, ranks_named, size_in_bytes
from buglab.comparison import Cause, Shown
from buglab.lab.memory_growth import PER_BATCH
from buglab.lab.results import Change, Experiment, Measures, Row

_TELLING_CURVES = {
    Cause.GRADIENT: "grad_norm",
    Cause.LR: "lr",
    Cause.UPDATE: "weight_distance",
    Cause.MODE: "validation_loss",
    Cause.EVALUATION: "validation_loss",
    Cause.PRINTED: "validation_loss",
    Cause.MEMORY: "memory",
}


def sentence_of(row: Row, experiment: Experiment) -> str:
    if row.verdict in ("skipped", "inconclusive"):
        return f"{row.verdict.capitalize()}: {row.reason}."
    own = row.runs[0].measures
    reference = (row.reference or experiment.references[0]).measures
    if row.verdict == "crash":
        when = f"after {count(own.steps, 'update')}" if own.steps else "before the first update"
        return f"Stops {when}: {row.reason}"
    seen = extent(own.steps, own.evaluations)
    if row.verdict == "equivalent":
        return f"The edit ran, and nothing changed in {seen}: the weights are bit-identical."
    if row.verdict == "dormant":
        return (
            f"Nothing changed in {seen}, because this loop cannot show the mistake: {row.reason}."
        )
    opening = "No error and no warning, yet" if row.verdict == "silent" else "It warns, and"
    if not row.changes:
        return f"It warns, although nothing else changed in {seen}."
    change, ranks = _describe(row.changes[0], own), row.changes[0].ranks
    if 0 < len(ranks) < len(row.runs[0].ranks) and row.changes[0].cause is not Cause.CHECKPOINT:
        change = f"on {ranks_named(ranks)} {change}"
    sentences = [f"{opening} {change}."]
    if own.weights_digest == reference.weights_digest and own.final_loss == reference.final_loss:
        return f"{sentences[0]} The weights are bit-identical."
    if skips_more(row, experiment):
        skipped = f"{own.skipped_steps:,} of {count(own.steps, 'update')}"
        sentences.append(f"The scaler skips {skipped} (reference: {reference.skipped_steps:,}).")
    if replicas_diverge(reference, own):
        sentences.append(f"The ranks' weights end {share_apart(own.replica_distance)} apart.")
    opening = "The"
    if has_example_seed(row) or len(row.runs) > 1:
        opening = f"On {'example ' * has_example_seed(row)}seed {row.runs[0].seed}, the"
    sentences += [f"{opening} {final_loss_clause(experiment.metric, own, reference)}.", _looks(row)]
    return " ".join(filter(None, sentences))


def final_loss_clause(metric: str, own: Measures, reference: Measures) -> str:
    """Describe the final loss, in words that follow "the"."""
    against = f"(reference: {figure(reference.final_loss)})"
    if own.final_loss is None:
        return f"{metric} {'was never seen' if own.loss_is_finite else 'is not finite'} {against}"
    ending = f"validation loss ends at {figure(own.final_loss)} {against}"
    if metric != "validation loss":
        ending = f"{metric} averages {figure(own.final_loss)} {against} over the run's last tenth"
    return ending if own.loss_is_finite else f"{ending}, but the training loss is not finite"


def _looks(row: Row) -> str:
    if not row.looks:
        return ""
    if row.looks == "unclear":
        return f"The {len(row.runs)} seeds do not agree on whether the loss is affected."
    if len(row.runs) > 1:
        return f"Over {len(row.runs)} seeds the loss looks {row.looks}."
    return f"That loss looks {row.looks}{' on this one seed' * rests_on_one_seed(row)}."


def replicas_diverge(reference: Measures, mutant: Measures) -> bool:
    return bool(mutant.replica_distance) and not reference.replica_distance


def share_apart(distance: float | None) -> str:
    return f"{figure(100 * (distance or 0), 2)}%"


def rests_on_one_seed(row: Row) -> bool:
    """Whether "better" or "worse" comes from a single seed, and so may be chance."""
    return row.looks in ("better", "worse") and (row.looks_seeds or len(row.runs)) == 1


def has_example_seed(row: Row) -> bool:
    """Whether the mutant does not repeat, so that its figures come from one seeded example run."""
    is_unrepeatable = any(change.cause == Cause.REPEATABILITY for change in row.changes)
    return is_unrepeatable and bool(row.runs) and row.runs[0].seed is not None


def skips_more(row: Row, experiment: Experiment) -> bool:
    """Whether the scaler skipped more updates than it did for the reference on any seed."""
    references = filter(None, (row.reference, *experiment.references))
    usual = max((run.measures.skipped_steps for run in references), default=0)
    return bool(row.runs) and row.runs[0].measures.skipped_steps > usual


def _describe(change: Change, own: Measures) -> str:
    if change.cause == Cause.MEMORY and own.leak is not None:
        return f"memory grows by {size_in_bytes(own.leak.slope)} per {own.leak.per}"
    if change.cause == Cause.MEMORY and own.evaluation_graphs:
        passes = count(own.evaluation_graphs, "evaluation pass", "evaluation passes")
        return f"{passes} build a graph that nothing uses"
    if change.cause == Cause.REPEATABILITY:
        return f"it no longer repeats: a second run shows {change.mutant} at update {change.step:,}"
    if change.cause == Cause.PRINTED:
        return f"it prints “{change.mutant}” where the reference prints “{change.reference}”"
    values = f"{change.detail} is {change.mutant}, not {change.reference}"
    if change.shown is Shown.MODES:
        phase = "training" if change.cause is Cause.MODE else "evaluation"
        values = f"{phase} runs with {change.mutant}, where the reference has {change.reference}"
    if change.shown is Shown.DIGESTS or change.cause is Cause.RNG:
        values = f"the runs differ in {change.detail}"
    if change.cause is Cause.MEMORY or change.detail.startswith("the number of"):
        return values
    when = "after" if change.cause in (Cause.EVALUATION, Cause.CHECKPOINT) else "at"
    return f"{when} update {change.step:,}, {values}"


def _is_in_evaluation(own: Measures) -> bool:
    """Whether the mutant's extra memory is taken in evaluation, and not in training."""
    return own.leak.per == PER_BATCH if own.leak else own.evaluation_graphs > 0


def telling_curve(row: Row) -> str:
    curves = row.runs[0].curves if row.runs else {}
    wanted = _TELLING_CURVES.get(row.changes[0].cause, "loss") if row.changes else "loss"
    if wanted == "memory" and _is_in_evaluation(row.runs[0].measures):
        wanted = "evaluation_memory"
    if row.runs and not row.runs[0].measures.loss_is_finite:
        wanted = "loss"
    return next((name for name in (wanted, "loss") if name in curves), "")
