"""Rules for batching: how the rows are grouped and padded changes neither a metric nor a loss."""

from collections.abc import Iterator

from buglab.analysis.run import Run
from buglab.analysis.wording import figure
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.reported_numbers import division_shown_by


@rule(
    "metric-from-last-batch",
    severity=Severity.WARNING,
    what="a reported number comes from the evaluation's last batch alone",
    why="A total that is assigned in the loop, and not added to, keeps only the last batch's part.",
    fix="add each batch's value to a total (`+=`), and divide once after the loop",
    explains=("printed-loss-miscounted",),
)
def metric_from_last_batch(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("metric-from-last-batch"):
        seen = f"in a shortened run, changing this value in the last of {found.numbers['batches']} "
        seen += f"batches moved the {found.names['shown']} in `{found.names['line']}`, and "
        seen += "changing it in all the others moved no reported number"
        yield Sighting(found.stack, seen, related=found.related)


@rule(
    "metric-depends-on-batches",
    severity=Severity.WARNING,
    what="a reported metric changes with the evaluation's batch size",
    why="IoU, F1, AUC, RMSE and perplexity are not means over rows. The mean of their values for "
    "each batch is another number than their value for the whole set.",
    fix="add up the counts, or collect the predictions, and compute the metric once after the loop",
)
def metric_depends_on_batches(run: Run) -> Iterator[Sighting | Remark]:
    for found in run.evidence_for("mean-of-batches"):
        yield Remark(found.stack, "a number is averaged over batches, and changes with their size")
    for found in run.evidence_for("metric-depends-on-batches"):
        names, numbers = found.names, found.numbers
        seen = f"in a shortened run, the same predictions gave the {names['shown']} in "
        seen += f"`{names['line']}` in batches of {numbers['size']}, and {names['then']} in "
        seen += f"batches of {numbers['then']}"
        yield Sighting(found.stack, seen, related=found.related)


@rule(
    "metric-counts-repeats",
    severity=Severity.WARNING,
    what="a reported metric counts some rows twice",
    why="A `DistributedSampler` repeats rows until every rank has as many. A metric that keeps the "
    "repeats changes with the number of ranks.",
    fix="give rank r the rows range(r, len(dataset), world_size), or drop the repeats",
)
def metric_counts_repeats(run: Run) -> Iterator[Sighting | Remark]:
    for found in run.evidence_for("drawn-with-replacement"):
        yield Remark(found.stack, "the evaluation draws rows with replacement, and so repeats some")
    for found in run.evidence_for("metric-counts-repeats"):
        seen = f"the sampler gave out {found.numbers['scored']:,} rows for a set of "
        seen += f"{found.numbers['rows']:,}; in a shortened run, repeating another row took "
        seen += f"the {found.names['shown']} in `{found.names['line']}` to {found.names['then']}"
        yield Sighting(found.stack, seen, related=found.related)


@rule(
    "accumulation-mean-of-means",
    severity=Severity.WARNING,
    what="an accumulated update is not that of the same rows in one batch",
    why="Each micro-batch's loss is a mean over its own tokens or positions. Those of a short "
    "micro-batch then weigh more, and the result changes with the number of accumulation steps.",
    fix="sum each micro-batch's losses, and divide by the count of terms in the whole update",
)
def accumulation_mean_of_means(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("accumulation-mean-of-means"):
        numbers = found.numbers
        seen = f"among {numbers['passes']} micro-batches with equally many rows in update "
        seen += f"{numbers['step']}, a term of one weighed {numbers['ratio']:.3g} times as much as "
        yield Sighting(found.stack, seen + "a term of another")


@rule(
    "loss-depends-on-padding",
    severity=Severity.WARNING,
    what="the loss changes with the amount of padding",
    why="Padded positions are in the loss's sum, or in the count that divides it. A row's weight "
    "then depends on the longest row of its batch.",
    fix="sum over the real positions only, and divide by their number",
    explains=("accumulation-mean-of-means",),
)
def loss_depends_on_padding(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("loss-depends-on-padding"):
        less, more = (figure(found.numbers[key], 5) for key in ("less", "more"))
        seen = f"padding the same rows further took the loss from {less} to {more}, and its "
        seen += f"gradient at the model's outputs to {found.numbers['ratio']:.4g} times the size; "
        seen += "the outputs for the first positions stayed the same"
        yield Sighting(found.stack, seen, related=found.related)


@rule(
    "printed-loss-miscounted",
    severity=Severity.WARNING,
    what="a printed loss or accuracy is not the mean of the values that it sums",
    why="A running total must be divided by the count of what went into it. A dataset's length is "
    "not that count under a sampler, nor is another loader's, nor rows where batches were summed.",
    fix="count what is added to the total, divide by that count, and reset both together",
)
def printed_loss_miscounted(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("printed-loss-miscounted"):
        yield Sighting(found.stack, division_shown_by(found), related=found.related)
