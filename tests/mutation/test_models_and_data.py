"""Sites for which the trace has no event: in model classes, datasets, loaders and seeds."""

import pytest

from buglab.experiment.noise import Noise
from buglab.experiment.verdicts import judge

TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in loader:
    optimizer.zero_grad()
    criterion(model(x), y).backward()
    optimizer.step()
"""
ROWS = """
from torch.utils.data import DataLoader, Dataset
class Rows(Dataset):
    def __init__(self):
        self.x, self.y = torch.rand(4, 4), torch.randint(3, (4,))
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return (self.x[index] - 0.5) / 2, self.y[index]
"""


def changes(script, entry):
    """Without running them."""
    lines = [line for mutant in script.mutants(entry) for line in mutant.diff.splitlines()[2:]]
    return [line[0] + line[1:].strip() for line in lines if line[0] in "+-"]


def test_only_classes_and_branches_that_ran_are_mutated_in_any_file(subject, write_script):
    write_script("from .net import Net\n", "parts/__init__.py")
    write_script(
        """
        import torch
        from torch.nn import Linear, Module, ModuleList as Several
        class Unused(Module):
            def __init__(self):
                super().__init__()
                self.spare = Several()
        class Shift(Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("by", torch.ones(4)
                                     * 2, persistent=False)
                if not self.training:
                    self.register_buffer("never", torch.ones(4))
            def forward(self, x):
                return x + self.by
        class Net(Module):
            def __init__(self):
                Module.__init__(self)
                self.head = Linear(4, 3)
                self.steps = Several(Shift() for _ in range(2))
            def forward(self, x):
                return self.head(self.steps[0](x))
        """,
        "parts/net.py",
    )
    script = subject("from parts import Net\nmodel = Net()" + TRAINING)
    assert changes(script, "layers-in-plain-list")[1:] == [
        "+self.steps = [Shift() for _ in range(2)]"
    ]
    assert changes(script, "super-init-missing") == ["-Module.__init__(self)"]
    mutant, run = script.checked("buffer-as-attribute")
    assert changes(script, "buffer-as-attribute")[2:] == ["+self.by = (torch.ones(4)", "+* 2)"]
    assert judge(script.run, run, Noise()).verdict == "equivalent"
    assert "no checkpoint is saved" in mutant.entry.dormant(script.run)


def test_lookalikes_and_calls_made_by_a_library_are_left_alone(subject):
    script = subject("""
        from torch.utils.checkpoint import checkpoint
        ModuleList = list
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.sizes = ModuleList([4, 3])
                self.head = nn.Linear(*self.sizes)
            def forward(self, x):
                return self.head(x)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            model = model.to("cpu")
            optimizer.zero_grad()
            nn.functional.mse_loss(checkpoint(model, x, use_reentrant=False), x[:, :3]).backward()
            optimizer.step()
    """)
    assert "no model keeps" in script.refusal("layers-in-plain-list")
    assert "calls no module" in script.refusal("forward-called-directly")
    assert "has no `x = x.to" in script.refusal("to-result-discarded")
    assert "one value for each row" in script.refusal("target-broadcast")


def test_a_loop_with_no_hook_and_nothing_to_convert_is_unchanged(subject):
    script = subject("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            x, y = x.to("cpu").float(), y.to("cpu")
            wanted = y.float().unsqueeze(dim=1)
            optimizer.zero_grad()
            nn.functional.l1_loss(model(x), wanted).backward()
            optimizer.step()
    """)
    assert changes(script, "to-result-discarded")[1:] == ['+x.to("cpu").float()', '+y.to("cpu")']
    assert changes(script, "target-broadcast")[1:] == ["+wanted = y.float()"]
    for name in ("forward-called-directly", "to-result-discarded"):
        assert judge(script.run, script.checked(name)[1], Noise()).verdict == "equivalent"


def test_a_seeding_helper_moves_whole_and_each_library_loses_only_its_seeds(subject):
    script = subject("""
        import random
        from numpy.random import default_rng
        def seed_all(seed):
            random.seed(seed)
            torch.manual_seed(seed)
        def main():
            seed_all(3)
            order = default_rng(seed=4).permutation(3)
            model = nn.Linear(4, 3)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x, y in (loader[index] for index in order):
                criterion(model(x), y).backward()
                optimizer.step()
        main()
    """)
    assert "model = nn.Linear(4, 3)\n    seed_all(3)\n" in script.text("seed-after-model")
    assert changes(script, "seed-missing") == ["-torch.manual_seed(0)", "-torch.manual_seed(seed)"]
    assert changes(script, "random-unseeded") == ["-random.seed(seed)"]
    assert changes(script, "numpy-unseeded")[1:] == ["+order = default_rng().permutation(3)"]


def test_a_row_changed_inside_a_persistent_worker_is_seen(subject):
    script = subject(
        ROWS
        + "loader = DataLoader(Rows(), 4, num_workers=1, persistent_workers=True)\n"
        + "loader = [*loader, *loader]"
        + TRAINING
    )
    assert changes(script, "dataset-row-in-place")[1:] == [
        "+row = self.x[index]",
        "+row -= 0.5",
        "+return row / 2, self.y[index]",
    ]
    judgement = judge(script.run, script.checked("dataset-row-in-place")[1], Noise())
    assert (judgement.verdict, judgement.first_step) == ("silent", 2)
    assert "DataLoader(Rows(), 4, num_workers=0)\n" in script.text("loader-without-workers")


@pytest.mark.slow
def test_torch_seeds_the_global_generators_of_workers_by_itself(subject):
    script = subject(
        ROWS
        + """
import random
import numpy as np
def draw(rows):
    return np.random.rand(), random.random()
def start(worker):
    np.random.seed(torch.initial_seed() % 2**32)
plain = DataLoader(Rows(), 4, num_workers=1, collate_fn=draw)
print(len({number for _ in range(2) for pair in plain for number in pair}), "different")
loader = DataLoader(Rows(), 4, num_workers=1, worker_init_fn=start)"""
        + TRAINING
    )
    assert "4 different" in script.run.trace.output
    assert "by itself" in script.refusal("workers-unseeded")
    mutant, run = script.checked("dataset-row-in-place")
    assert judge(script.run, run, Noise()).verdict == "equivalent"
    assert "its own copy" in mutant.entry.dormant(script.run)
