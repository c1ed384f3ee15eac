"""The operators for several ranks, on a script in another style than the catalogue's examples."""

import pytest

from buglab.mutation.catalogue import FOR_RANKS

pytestmark = pytest.mark.slow

SCRIPT = """\
import os
import torch
from torch import nn


def mean_of_all(value):
    torch.distributed.all_reduce(value)
    value /= torch.distributed.get_world_size()
    return value


class Trainer:
    def __init__(self, index):
        self.leads = index == 0
        self.draws = torch.Generator().manual_seed(7 * index + 3)
        self.net = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        self.optim = torch.optim.SGD(self.net.parameters(), lr=0.1)

    def step(self):
        x = torch.randn(8, 4, generator=self.draws)
        loss = nn.functional.mse_loss(self.net(x), x[:, :1])
        self.optim.zero_grad()
        loss.backward()
        size = nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)
        self.optim.step()
        shown = mean_of_all(loss.detach().clone())
        print(f"loss {shown:.3f} norm {size:.3f}")

    def keep(self):
        if not self.leads:
            return
        torch.save(self.net.state_dict(), "last.pt")


torch.distributed.init_process_group("gloo")
trainer = Trainer(int(os.environ["RANK"]))
for number in range(3):
    trainer.step()
    if number % 2 == 0 and trainer.leads:
        torch.save(trainer.optim.state_dict(), "optimizer.pt")
for weight in trainer.net.parameters():
    torch.distributed.all_reduce(weight.data)
print("averaged")
trainer.keep()
"""


@pytest.fixture(scope="module")
def script(subject_at, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "train.py"
    path.write_text(SCRIPT)
    return subject_at(path, nproc=2)


def edited(mutant):
    lines = (line for line in mutant.diff.splitlines() if line[:3] not in ("+++", "---"))
    return [line[0] + line[1:].strip() for line in lines if line[0] in "+-"]


def test_a_guard_is_found_in_an_early_return_and_in_a_longer_condition(script):
    assert [edited(mutant) for mutant in script.mutants("every-rank-writes-checkpoint")] == [
        ["-if not self.leads:", "-return"],
        ["-if number % 2 == 0 and trainer.leads:", "+if number % 2 == 0:"],
    ]


def test_a_metric_loses_its_division_too_and_averaged_weights_are_no_metric(script):
    (mutant,) = script.mutants("metric-from-one-shard")
    assert edited(mutant) == [
        "-torch.distributed.all_reduce(value)",
        "-value /= torch.distributed.get_world_size()",
    ]


def test_without_a_loader_a_ranks_own_generator_is_its_data(script):
    (mutant,) = script.mutants("ranks-share-batches")
    assert edited(mutant)[1] == "+self.draws = torch.Generator().manual_seed(3)"
    assert "no statement gives each rank a seed" in script.refusal("same-noise-on-every-rank")


def test_a_clip_stays_on_every_rank_that_reads_its_result(script):
    assert "every rank needs `size`" in script.refusal("clip-on-one-rank")


def test_one_process_has_none_of_these_mistakes(subject):
    alone = subject("criterion(model(loader[0][0]), loader[0][1]).backward()\noptimizer.step()\n")
    for entry in FOR_RANKS:
        assert "one process" in alone.refusal(entry.name)


def test_set_epoch_goes_with_the_loaders_sampler_whatever_the_variables_are_called(subject):
    loop = """
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
        torch.distributed.init_process_group("gloo")
        rows = TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
        batches = DataLoader(rows, 4, sampler=DistributedSampler(rows))
        order = batches.sampler
        sampler = DistributedSampler(rows)
        order.set_epoch(1)
        sampler.set_epoch(1)
        for x, y in batches:
            criterion(model(x), y).backward()
            optimizer.step()
    """
    (mutant,) = subject(loop, nproc=2).mutants("ranks-share-batches")
    assert [line for line in edited(mutant) if "set_epoch" in line] == ["-order.set_epoch(1)"]
