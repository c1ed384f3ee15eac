"""Loops that live inside a library."""

import pytest
from probe.scripts import rules_broken, script

from buglab.trace.events import Backward, Update

pytestmark = pytest.mark.slow

ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
model = nn.Sequential(mlp(), nn.Dropout(0.1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
loader = torch.utils.data.DataLoader(list(zip(X, Y)), batch_size=6, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(F.cross_entropy(model(x), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
model.eval()
with torch.no_grad():
    print(F.cross_entropy(model(X), Y).item())
show(*model.parameters())
"""
LIGHTNING = """
import lightning, logging
logging.disable(logging.INFO)
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(mlp(), nn.Dropout(0.1))
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self.net(batch[0]), batch[1]))
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)]
loader = torch.utils.data.DataLoader(list(zip(X, Y)), batch_size=12)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=2, accumulate_grad_batches=PASSES, gradient_clip_val=1.0,
    logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False,
)
trainer.fit(task := Task(), loader, loader)
show(*task.parameters())
"""


def test_sixteen_steps_under_accelerate_are_four_updates(unchanged_trace_of):
    trace = unchanged_trace_of(script(ACCELERATE))
    assert (len(list(trace.of(Backward))), len(list(trace.of(Update)))) == (16, 4)
    assert rules_broken(trace) == []


def test_a_missing_zero_grad_is_found_under_accelerate(trace_of):
    trace = trace_of(script(ACCELERATE.replace("optimizer.zero_grad()", "pass")))
    assert trace.notes == []
    assert rules_broken(trace) == ["gradient-reused"]


@pytest.mark.parametrize("passes", [1, 4])
def test_lightning_is_unchanged_and_read_as_correct(passes, unchanged_trace_of):
    trace = unchanged_trace_of(script(LIGHTNING.replace("PASSES", str(passes))))
    assert (len(list(trace.of(Backward))), trace.steps) == (16, 16 // passes)
    assert rules_broken(trace) == []


def test_a_softmax_before_the_loss_is_found_under_lightning(trace_of):
    faulty = LIGHTNING.replace("PASSES", "4").replace("(batch[0])", "(batch[0]).softmax(1)")
    trace = trace_of(script(faulty))
    assert trace.notes == []
    assert rules_broken(trace) == ["wrong-loss-input"]
