"""The claims on further mistakes and on controls, each with what would have to be measured."""

from buglab.lab.claims import further_checks as checks
from buglab.lab.claims.conditions import (
    BATCH_NORM,
    CLIP,
    DECAY_OVERFLOWS,
    MOMENTUM,
    RECURRENT,
    TRANSFORMER,
)
from buglab.lab.claims.judging import Claim

_EXPLODES = (
    f"without the clip, the gradient's norm passes {checks.EXPLOSION} times the largest that the "
    "clipped run meets"
)
_IDENTICAL = "weights, metrics and memory are the reference's, with no new warning"
_WANDERS = "two runs differ where the reference's do not"

FURTHER_CLAIMS = (
    Claim(
        "clip-saves-recurrent-nets",
        "Clipping keeps the gradients of a recurrent net from exploding.",
        _EXPLODES,
        {"clip-missing": ""},
        checks.gradient_explodes,
        about=(RECURRENT,),
        causes=[(MOMENTUM,)],
    ),
    Claim(
        "clip-saves-transformers",
        "Clipping keeps the gradients of a transformer from exploding.",
        _EXPLODES,
        {"clip-missing": ""},
        checks.gradient_explodes,
        about=(TRANSFORMER,),
        # Adam bounds each update, so a large gradient cannot bring about a larger one.
        causes=[(MOMENTUM,)],
        limit="the transformer is small and shallow, and it warms up",
    ),
    Claim(
        "high-rate-gives-nan",
        "A learning rate that is too high gives NaN.",
        "the loss is not finite at the end, at a million times the rate",
        {"lr-too-high": ""},
        checks.loss_turns_nan,
        reads_crashes=True,
        causes=[(MOMENTUM, ~CLIP), (DECAY_OVERFLOWS,), (RECURRENT,)],
    ),
    Claim(
        "clip-does-not-limit-adam",
        "A clip limits the gradient's norm, and not the size of AdamW's update.",
        "without the clip, the first update grows by a factor nearer to 1 than to the gradient's",
        {"clip-missing": ""},
        checks.update_ignores_clip,
        limit="only the first update is compared, where both sides have the same weights",
    ),
    Claim(
        "statistics-take-in-validation",
        "Without eval(), BatchNorm's running statistics take in the validation data.",
        "a BatchNorm layer updates its running statistics during an evaluation",
        {"eval-mode-missing": ""},
        checks.statistics_take_in_validation,
        about=(BATCH_NORM,),
    ),
    Claim(
        "late-clearing-is-valid",
        "Clearing the gradients after the step, or between forward and backward, is valid.",
        _IDENTICAL,
        {
            "zero-grad-after-step": "after the step",
            "zero-grad-after-forward": "between forward and backward",
        },
        checks.nothing_changes,
    ),
    Claim(
        "inference-mode-is-valid",
        "inference_mode can stand for no_grad.",
        _IDENTICAL,
        {"inference-mode": ""},
        checks.nothing_changes,
    ),
    Claim(
        "softmax-changes-objective",
        "A softmax before cross-entropy changes the objective.",
        "the first loss differs from the reference's",
        {"softmax-before-loss": ""},
        checks.objective_changes,
    ),
    Claim(
        "shapes-broadcast",
        "(N,1) predictions against (N,) targets broadcast, may warn, and run on.",
        "the loss is given shapes that broadcast, and the run completes",
        {"target-broadcast": ""},
        checks.broadcasts_and_runs_on,
    ),
    Claim(
        "plain-list-is-unregistered",
        "Layers in a plain list are not registered.",
        "fewer parameters reach the optimizer",
        {"layers-in-plain-list": ""},
        checks.layers_are_unregistered,
        reads_crashes=True,
    ),
    Claim(
        "attribute-is-not-saved",
        "A plain tensor attribute is not saved.",
        "the checkpoint holds fewer values",
        {"buffer-as-attribute": ""},
        checks.attribute_is_not_saved,
    ),
    Claim(
        "attribute-is-not-moved",
        "A plain tensor attribute is not moved with its model.",
        "the run raises once the model is on a GPU",
        {"buffer-as-attribute": ""},
        checks.attribute_is_not_moved,
        reads_crashes=True,
        needs_gpu=True,
    ),
    Claim(
        "forward-skips-hooks",
        "Calling forward directly skips hooks.",
        "a model whose hook changes its input computes another loss",
        {"forward-called-directly": ""},
        checks.hooks_are_skipped,
    ),
    Claim(
        "super-init-is-required",
        "A module's constructor must call super().__init__().",
        "the run raises before its first update",
        {"super-init-missing": ""},
        checks.construction_raises,
        reads_crashes=True,
    ),
    Claim(
        "to-leaves-its-tensor",
        "x.to(...) leaves x as it was.",
        "the run raises or changes when the result of a real conversion is thrown away",
        {"to-result-discarded": ""},
        checks.tensor_is_unconverted,
        reads_crashes=True,
    ),
    Claim(
        "short-batch-is-overweighted",
        "A mean of batch means overweights a short batch.",
        "the printed mean differs from the one that weights each batch by its size",
        {"mean-of-batch-means": ""},
        checks.only_the_printed_mean_changes,
    ),
    Claim(
        "in-place-alters-dataset",
        "An in-place transform of a row alters the dataset.",
        "the dataset's arrays differ after a batch is fetched",
        {"dataset-row-in-place": ""},
        checks.dataset_is_altered,
    ),
    Claim(
        "item-waits-for-gpu",
        ".item() on every step makes the host wait for a GPU.",
        "more values are read from a GPU's tensors than in the reference",
        {"item-every-step": ""},
        checks.host_waits_more,
        needs_gpu=True,
    ),
    Claim(
        "torch-seeds-only-torch",
        "Seeding torch does not seed NumPy or random.",
        _WANDERS,
        {"numpy-unseeded": "of NumPy", "random-unseeded": "of random"},
        checks.no_longer_repeats,
    ),
    Claim(
        "workers-need-seeding",
        "Loader workers repeat only with a generator and a worker_init_fn.",
        f"with neither of them, {_WANDERS}",
        {"workers-unseeded": ""},
        checks.no_longer_repeats,
        limit="the worker draws from random, and from a seeded NumPy generator that the dataset "
        "holds; one that was given no seed would not repeat, with or without workers",
    ),
    Claim(
        "logged-rate-is-the-next",
        "A rate read after the scheduler's step is the next update's.",
        "the printed rate is the one that the next update uses",
        {"lr-logged-after-step": ""},
        checks.logs_the_next_rate,
    ),
    Claim(
        "weights-alone-do-not-resume",
        "Weights alone do not resume a run: it needs the optimizer's, the scheduler's and the "
        "generators' state too.",
        "leaving out any one of the three changes the final weights",
        {
            "optimizer-not-restored": "of the optimizer's state",
            "scheduler-not-restored": "of the scheduler's state",
            "generator-not-restored": "of the generators' state",
        },
        checks.resumed_run_departs,
    ),
)
