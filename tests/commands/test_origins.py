"""A finding about data moves from where the mistake shows to the statement that made it."""

import pytest

from buglab.commands.check import check_target
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

pytestmark = pytest.mark.slow

TABLE = """
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
rng = np.random.default_rng(0)
table = rng.normal(size=(200, 7)).astype("float32")
table[:, 6] = table[:, 0] + table[:, 1]
raw, y = torch.tensor(table[:, :6]) * 40 + 100, torch.tensor(table[:, 6:])
def scaled(x):
    return (x - 100) / 40
def batches(x, y):
    return DataLoader(TensorDataset(x, y), 32)
class Rows(Dataset):
    def __init__(self, x, prepare):
        self.x, self.prepare = x, prepare
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        return self.prepare(self.x[i]), y[i]
class Chain:
    def __init__(self, *steps):
        self.steps = steps
    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x
val = []
{prepare}
model = nn.LazyLinear(1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    for inputs, targets in train:
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        print([F.mse_loss(model(inputs), targets).item() for inputs, targets in val])
"""
TOKENS = """
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
text = np.random.default_rng(0).integers(1, 20, size=(16, 12))
embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
optimizer = torch.optim.SGD([*embed.parameters(), *head.parameters()], lr=0.1)
model = lambda inputs: head(embed(inputs).cumsum(1))
{prepare}
for step in range(4):
    optimizer.zero_grad()
    logits = model(inputs)
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    optimizer.step()
"""
UNLIKE, SEEN = "validation-prepared-differently", "validation-in-training"
GIVEN, APART = "targets-in-inputs", "targets-shuffled-apart"
IN_TABLES = {
    "a set that is not scaled": (
        UNLIKE,
        """
ours = scaled(raw[:160]).float()
theirs = raw[160:].float()  # blamed
train, val = batches(ours, y[:160]), batches(theirs, y[160:])""",
    ),
    "a NumPy set that is not scaled": (
        UNLIKE,
        """
ours, theirs = np.split(raw.numpy(), [160])
mean, deviation = ours.mean(0), ours.std(0)
ours = torch.from_numpy((ours - mean) / deviation)
theirs = torch.from_numpy(theirs)  # blamed
train, val = batches(ours, y[:160]), batches(theirs, y[160:])""",
    ),
    "a set that is scaled twice": (
        UNLIKE,
        """
ours, theirs = scaled(raw).split(160)
theirs = theirs / 40  # blamed
train, val = batches(ours, y[:160]), batches(theirs, y[160:])""",
    ),
    "a scaling that is thrown away": (
        UNLIKE,
        """
ours, theirs = raw[:160].clone(), raw[160:].clone()
ours.sub_(100).div_(40)
theirs.sub(100).div(40)  # blamed
train, val = batches(ours, y[:160]), batches(theirs, y[160:])""",
    ),
    "a chain of transforms that lacks one, in workers": (
        UNLIKE,
        """
for_training = Chain(torch.clone, scaled)
for_validation = Chain(torch.clone)  # blamed
ours, theirs = Rows(raw[:160], for_training), Rows(raw[160:], for_validation)
train, val = (DataLoader(rows, 32, num_workers=1) for rows in (ours, theirs))""",
    ),
    "a helper that is told not to scale": (
        UNLIKE,
        """
def prepared(x, scale=False):
    x = x.float()
    return scaled(x) if scale else x
ours = prepared(raw[:160], scale=True)
theirs = prepared(raw[160:])  # blamed
train, val = batches(ours, y[:160]), batches(theirs, y[160:])""",
    ),
    "indices that overlap": (
        SEEN,
        """
x, order = scaled(raw).numpy(), rng.permutation(200)
ours = order[:160]
theirs = order[130:]  # blamed
train = batches(torch.from_numpy(x[ours]), y[ours])
val = batches(torch.from_numpy(x[theirs]), y[theirs])""",
    ),
    "a subset that has every row": (
        SEEN,
        """
whole = TensorDataset(scaled(raw), y)
ours = torch.utils.data.Subset(whole, range(200))  # blamed
theirs = torch.utils.data.Subset(whole, range(160, 200))
train, val = DataLoader(ours, 32), DataLoader(theirs, 32)""",
    ),
    "a window that ends at its target": (
        GIVEN,
        """
series = torch.randn(120)
windows = torch.stack([series[at : at + 6] for at in range(96)])
following = torch.stack([series[at + 5] for at in range(96)])  # blamed
train = batches(windows, following[:, None])""",
    ),
    "a column that is the target": (
        GIVEN,
        """
rows = table[rng.permutation(200)]
features = rows[:, 1:].copy()  # blamed
for at in range(200):
    features[at, 0] *= 2
answers = rows[:, -1:]
features = features.astype("float64").astype("float32")
train = batches(torch.Tensor(features), torch.Tensor(answers))""",
    ),
    "a column that is joined on": (
        GIVEN,
        """
x = torch.cat([scaled(raw), y], 1)  # blamed
train = batches(x[:160], y[:160])""",
    ),
    "inputs that are shuffled alone, in place": (
        APART,
        """
x, answers = scaled(raw).numpy(), y.numpy()
class Epochs:
    def __iter__(self):
        rng.shuffle(x)  # blamed
        return zip(torch.tensor(x).split(20), torch.tensor(answers).split(20))
train = Epochs()""",
    ),
    "two orders": (
        APART,
        """
x = scaled(raw)
class Epochs:
    def __iter__(self):
        inputs = x[torch.randperm(200)]
        targets = y[torch.randperm(200)]  # blamed
        return zip(inputs.split(20), targets.split(20))
train = Epochs()""",
    ),
}
IN_TOKENS = {
    "targets that are not moved on": (
        GIVEN,
        """
inputs = text[:, :-1]
targets = text[:, :-1].copy()  # blamed
inputs, targets = map(torch.from_numpy, (inputs, targets))""",
    ),
    "inputs that are moved on too": (
        GIVEN,
        """
text = torch.tensor(text)
inputs = text[:, 1:]  # blamed
targets = text[:, 1:]""",
    ),
    "a mask that is one place late": (
        "future-tokens-seen",
        """
inputs, targets = torch.tensor(text[:, :-1]), torch.tensor(text[:, 1:])
class Attention(nn.Module):
    def __init__(self, embed, head):
        super().__init__()
        self.embed, self.head, self.mix = embed, head, nn.MultiheadAttention(8, 1, batch_first=True)
        later = torch.ones(20, 20).triu(2)  # blamed
        self.register_buffer("later", later.bool())
    def forward(self, x):
        h = self.embed(x)
        return self.head(self.mix(h, h, h, attn_mask=self.later[:11, :11])[0])
model = Attention(embed, head)
optimizer.add_param_group({"params": model.mix.parameters()})""",
    ),
    "targets that are all masked": (
        "no-targets",
        """
inputs, targets = torch.tensor(text[:, :-1]), torch.tensor(text[:, 1:])
targets[inputs > 0] = -100  # blamed
targets = targets.contiguous()""",
    ),
}
CASES = {
    name: (rule, script.format(prepare=prepare))
    for script, cases in ((TABLE, IN_TABLES), (TOKENS, IN_TOKENS))
    for name, (rule, prepare) in cases.items()
}


@pytest.fixture
def check(runner, write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source: check_target(
        script_target(write_script(source)), RunOptions(), runner=runner
    )


@pytest.mark.parametrize(("rule", "source"), CASES.values(), ids=CASES)
def test_the_finding_names_the_statement_that_made_the_mistake(check, rule, source):
    (finding,) = check(source).findings
    assert finding.rule == rule
    assert finding.location.source.endswith("# blamed")
    assert "a second run traced" in finding.seen


@pytest.mark.parametrize("line", ["# blamed", "targets.flatten()).backward()"])
def test_a_comment_suppresses_it_where_it_was_made_or_where_it_shows(check, line):
    rule, source = CASES["targets that are not moved on"]
    result = check(source.replace(line, f"{line}  # buglab: ignore[{rule}]"))
    assert (result.findings, result.suppressed) == ((), 1)


def test_the_finding_stays_where_it_shows_if_the_second_run_fails(check):
    _, source = CASES["targets that are not moved on"]
    (finding,) = check(f"import sys\nassert sys.gettrace() is None\n{source}").findings
    assert "cross_entropy" in finding.location.source
    assert "second run" not in finding.seen
