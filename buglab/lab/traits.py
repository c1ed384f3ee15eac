"""What a reference run shows of the conditions under which its loop trains."""

import math

from buglab.analysis.run import Run
from buglab.lab.results import Trait
from buglab.trace.events import Clip, ScalerCall, Update


def traits_of(run: Run) -> list[Trait]:
    settings = [update.settings for update in run.of(Update) if update.settings]
    momenta = [value for each in settings for value in each.values.get("momentum", ())]
    seen = {
        Trait.ADAPTIVE: any(each.adaptive for each in settings),
        Trait.MOMENTUM: any(map(any, momenta)),
        Trait.CLIP: any(math.isfinite(clip.limit) for clip in run.of(Clip)),
        Trait.ACCUMULATION: any(len(step.backwards) > 1 for step in run.steps),
        Trait.AUTOCAST: any(forward.autocast for forward in run.training),
        Trait.SCALER: any(call.enabled for call in run.of(ScalerCall)),
        Trait.DROPOUT: any(forward.dropout_on for forward in run.training),
        Trait.BATCH_NORM: any(forward.norm_on for forward in run.training),
        Trait.RECURRENT: any(model.recurrent for model in run.trace.models),
        Trait.ATTENTION: any(model.attention for model in run.trace.models),
    }
    return [trait for trait, present in seen.items() if present]
