"""A term weighs the same in the loss, whichever micro-batch it is in and however that is padded."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data._utils import fetch

from buglab.probe import tensors
from buglab.probe.inspection.evaluation_trials import is_total
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.trials import Blocked, described
from buglab.trace.events import Forward
from buglab.trace.experiments import Evidence, Experiment, Obstacle

_MORE_PADDING = 4  # positions, where no loader shows how long a row may be
_MOST_VALUES = 2**22  # of an output that is compared whole


@experiment(Experiment.ACCUMULATION, When.START)
def weigh_micro_batches(scene: Scene) -> Iterator[Evidence]:
    """Read from each backward pass's graph what the terms of its loss are divided by."""
    if scene.plan.passes < 2:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    recorder = scene.context.recorder

    def change(measured: dict[str, Any]) -> None:
        @_disable_current_modes()  # under the tape, a saved Python number cannot be read
        def note(roots: Any, *args: Any, **kwargs: Any) -> None:
            forwards = (e for e in reversed(recorder.events) if isinstance(e, Forward))
            rows = next((forward.rows for forward in forwards), 0)
            for root in (each for each in tensors.tensors_in(roots) if each.numel() == 1):
                for path, factor, count in _means(root.grad_fn) if rows > 1 else ():
                    passes[recorder.step, recorder.stacks.current(), rows, path, factor] += [count]

        passes = measured["passes"] = defaultdict(list)
        recorder.patch(torch.autograd, "backward", note)

    trial = scene.trials.run(change).unless_failed()
    if not trial.measured["passes"]:
        raise Blocked(Obstacle.NO_DIVISOR)
    for (step, stack, *_), counts in trial.measured["passes"].items():
        if len(set(counts)) > 1 and all(count > 0 and count.is_integer() for count in counts):
            numbers = {"step": step + 1, "passes": len(counts), "ratio": max(counts) / min(counts)}
            yield Evidence("accumulation-mean-of-means", stack, numbers)
            return


def _means(
    node: Any, path: str = "", factor: float = 1.0, count: float = 1.0
) -> Iterator[tuple[str, float, float]]:
    """For each sum or mean that a scalar is linear in: its path, its multiplier and its divisor."""
    kind = type(node).__name__.partition("Backward")[0]
    inputs = [each for each, _ in getattr(node, "next_functions", ())]
    path += f"/{kind}"
    if kind in ("Add", "Sub", "Neg", "ToCopy", "Clone"):
        for number, each in enumerate(inputs):
            yield from _means(each, f"{path}{number}", factor, count)
    elif kind == "Mul" and inputs[0] is None:
        yield from _means(inputs[1], path, factor * float(node._saved_self), count)
    elif kind == "Mul" and not any(inputs[1:]):
        yield from _means(inputs[0], path, factor * float(node._saved_other), count)
    elif kind == "Div" and not any(inputs[1:]):
        yield from _means(inputs[0], path, factor, count * float(node._saved_other))
    elif kind == "Mean":
        yield path, factor, count * math.prod(node._saved_self_sym_sizes)
    elif kind == "Sum" or getattr(node, "_saved_reduction", None) == nn._reduction.get_enum("sum"):
        yield path, factor, count
    elif hasattr(node, "_saved_total_weight"):  # the targets that are not ignored
        yield path, factor, count * float(node._saved_total_weight)
    elif hasattr(node, "_saved_reduction") and hasattr(node, "_saved_self"):
        yield path, factor, count * node._saved_self.numel()


@experiment(Experiment.MORE_PADDING, When.START)
def add_padding(scene: Scene) -> Iterator[Evidence]:
    """Compute the first loss on the same rows twice, with less padding and with more."""

    def run(*, more: bool) -> dict[str, Any]:
        trial = scene.trials.run(lambda measured: _watch_first_loss(scene, measured, more=more))
        return trial.unless_failed().measured

    more = run(more=True)
    if "loss" not in more:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    less = run(more=False)
    pairs = list(zip(less["outputs"], more["outputs"], strict=True))
    if not pairs or less["draws"] != more["draws"]:
        raise Blocked(Obstacle.OUTPUTS_MOVED)
    resolution = max(torch.finfo(output.dtype).eps for output, _ in pairs) ** 0.5
    for short, long in pairs:  # a model that reads the padding is another rule's business
        gap = (_corner(long, short) - short).nan_to_num().abs().max()
        if gap > resolution / 10 * short.nan_to_num(0, 0, 0).abs().max():
            raise Blocked(Obstacle.OUTPUTS_MOVED)
    # An untrained model errs about as much on padding as elsewhere, so the gradient shows more.
    if abs(more["norm"] - less["norm"]) > resolution * less["norm"] > 0:
        totals = zip(less["totals"], more["totals"], strict=False)
        moved = (a[0] for a, b in totals if not math.isclose(a[1], b[1], rel_tol=resolution))
        stack = next(moved, less["totals"][-1][0] if less["totals"] else less["stack"])
        numbers = {"less": less["loss"], "more": more["loss"], "ratio": more["norm"] / less["norm"]}
        yield Evidence("loss-depends-on-padding", stack, numbers, related=(less["stack"],))


def _watch_first_loss(scene: Scene, measured: dict[str, Any], *, more: bool) -> None:
    recorder, pad_sequence = scene.context.recorder, torch._C._nn.pad_sequence
    fetch_rows: Any = fetch._MapDatasetFetcher.fetch
    outputs: list[Tensor] = []
    totals = measured["totals"] = []
    padded: list[bool] = []
    running: list[nn.Module] = []

    def fetch_shorter(fetcher: Any, indices: list[int]) -> Any:
        setattr(torch._C._nn, "pad_sequence", pad_sequence)  # noqa: B010
        if fetcher.auto_collation and not isinstance(fetcher.collate_fn, _Collate):
            fetcher.collate_fn = _Collate(fetcher.collate_fn, more, padded)
        return fetch_rows(fetcher, indices)

    def pad_further(rows: list[Tensor], *args: Any) -> Tensor:
        padded.append(True)
        filler = rows[0].new_zeros(max(map(len, rows)) + more * _MORE_PADDING, *rows[0].shape[1:])
        batch = pad_sequence([*rows, filler], *args)
        return batch.narrow(0 if args[0] else 1, 0, len(rows)).contiguous()

    def called(module: nn.Module, event: Forward) -> None:
        if padded:
            running[:] = [module.eval()]  # dropout would draw other masks
        elif torch.is_grad_enabled() and scene.context.graphs.passes:
            recorder.stop("")

    def returned(module: nn.Module, args: Any, result: Any) -> None:
        if module in running:
            outputs.extend(t for t in tensors.tensors_in(result, 1) if t.ndim and t.requires_grad)

    def operated(operation: Any, args: Any, result: Any) -> None:
        if padded and is_total(operation, result) and operation.inputs[0].requires_grad:
            totals.append((operation.stack, float(tensors.tensors_in(result)[0])))

    def differentiated(roots: Any, *args: Any, **kwargs: Any) -> None:
        if not padded:  # the first batch may have been padded before the trial began
            return
        try:
            loss = tensors.tensors_in(roots)[0].sum()
            gradients = torch.autograd.grad(loss, outputs, allow_unused=True) if outputs else ()
            measured["norm"] = math.hypot(*(float(t.norm()) for t in gradients if t is not None))
            kept = (t if t.numel() <= _MOST_VALUES else t[..., :16] for t in outputs)
            measured["outputs"] = [tensors.plain(t).to("cpu", copy=True) for t in kept]
            measured["loss"] = float(tensors.plain(loss))
            measured["stack"], measured["draws"] = recorder.stacks.current(), tensors.rng_digest()
        except RuntimeError as error:
            scene.trials.end(described(error))
        recorder.stop("")

    setattr(torch._C._nn, "pad_sequence", pad_further)  # noqa: B010
    setattr(fetch._MapDatasetFetcher, "fetch", fetch_shorter)  # noqa: B010
    scene.context.before_forward.append(called)
    nn.modules.module.register_module_forward_hook(returned)
    scene.tape.listeners.append(operated)
    recorder.patch(torch.autograd, "backward", differentiated)


class _Collate:
    """Makes a batch of the shorter rows. The script's own function pads it to the longest row."""

    def __init__(self, collate: Callable[[Any], Any], more: bool, padded: list[bool]) -> None:
        self._collate, self._more, self._padded = collate, more, padded

    def __call__(self, rows: list[Any]) -> Any:
        sizes = [max(map(torch.numel, _tensors(self._copy_of([row]))), default=0) for row in rows]
        limit = min(median(sizes), max(sizes) - 1)
        shorter = [row for row, size in zip(rows, sizes, strict=True) if size <= limit]
        if not shorter:
            return self._collate(rows)
        chosen = (shorter * len(rows))[: len(rows)]
        batch, wide = self._copy_of(chosen), self._copy_of([*chosen, rows[sizes.index(max(sizes))]])
        pairs = zip(_tensors(batch), _tensors(wide), strict=True)
        found = [(narrow, _without_extra_row(extended, narrow)) for narrow, extended in pairs]
        # A value for each row that changes with the padding, as a relative length does.
        if any(widened is None and narrow.ndim == 1 for narrow, widened in found):
            return self._collate(rows)
        for narrow, widened in found:
            if widened is not None and widened.shape != narrow.shape:
                self._padded.append(True)
                narrow.data = widened.contiguous() if self._more else narrow.data
        return batch

    def _copy_of(self, rows: list[Any]) -> Any:
        return self._collate(copy.deepcopy(rows))  # it may pad a row in place


def _tensors(batch: Any) -> list[Tensor]:
    return tensors.tensors_in(dict(batch) if isinstance(batch, Mapping) else batch)


def _without_extra_row(extended: Tensor, narrow: Tensor) -> Tensor | None:
    """The rows lie along one of the first two axes, and may have been sorted by their length."""
    for axis, start in itertools.product(range(min(narrow.ndim, 2)), (0, 1)):
        if extended.shape[axis] == narrow.shape[axis] + 1:
            rest = extended.narrow(axis, start, narrow.shape[axis])
            if torch.equal(_corner(rest, narrow), narrow):
                return rest
    return None


def _corner(larger: Tensor, smaller: Tensor) -> Tensor:
    return larger[tuple(map(slice, smaller.shape))]
