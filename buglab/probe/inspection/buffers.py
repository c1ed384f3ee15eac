"""An evaluation leaves the running statistics of the script's own layers as they were."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.inspection.attempts import Blocked
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.observers.model_state import saved_buffers
from buglab.trace.events import Forward
from buglab.trace.experiments import Evidence, Experiment, Obstacle


@experiment(Experiment.BUFFERS, When.EVALUATION, reads_tape=False)
def follow_buffers(scene: Scene) -> Iterator[Evidence]:
    """Find a buffer that eval mode changes, and that the next update changes further from there."""
    if not any(
        _own_buffers(each) for each in scene.structure.modules() if "_buffers" in vars(each)
    ):
        raise Blocked(Obstacle.DOES_NOT_APPLY)

    def change(measured: dict[str, Any]) -> None:
        before: dict[str, int] = {}
        left: dict[tuple[int, str], tuple[int, Evidence]] = {}  # by the evaluation

        def called(module: nn.Module, event: Forward) -> None:
            before.update({name: tensors.digest(b) for name, b in _own_buffers(module).items()})

        def returned(module: nn.Module, event: Forward) -> None:
            for name, buffer in _own_buffers(module).items():
                if before.get(name) in (None, now := tensors.digest(buffer)):
                    continue
                if not module.training:
                    writer = scene.tape.value_of(buffer).made_by
                    line, names = writer.stack if writer else event.stack, {"buffer": name}
                    found = Evidence("evaluation-changes-buffers", line, {}, names, (event.stack,))
                    left[id(module), name] = now, found
                elif (known := left.get((id(module), name))) and known[0] == before[name]:
                    measured.setdefault("found", known[1])

        scene.context.before_forward.append(called)
        scene.context.after_forward.append(returned)

    next_update = scene.context.recorder.step + 1
    yield from scene.trials.run(change, until=next_update).unless_failed().measured.values()


def _own_buffers(module: nn.Module) -> dict[str, Tensor]:
    """torch's own layers heed their mode, or have a switch of their own, as its observers do."""
    return {
        name: buffer
        for name, owner, buffer in saved_buffers(module)
        if not type(owner).__module__.startswith("torch.")
    }
