"""The experiments on batching, gradients, side effects and inputs, with look-alikes."""

import textwrap

import pytest

from buglab.commands.check import check_target
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

START = """
import copy, math, random, time
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
x = torch.randn(160, 6)
y = x[:, :3].argmax(1)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
train = DataLoader(TensorDataset(x[:96], y[:96]), 16, shuffle=True)
held = DataLoader(TensorDataset(x[96:156], y[96:156]), 16)
slices = list(zip(x[96:].split(16), y[96:].split(16)))
passes = 1
def loss_of(batch):
    return F.cross_entropy(model(batch[0]), batch[1])
def evaluate():
    pass
def follow():
    pass
def f1(guess, truth):
    hits = np.array([((guess == c) & (truth == c)).sum() for c in range(3)])
    sizes = np.bincount(guess, minlength=3) + np.bincount(truth, minlength=3)
    return (2 * hits / np.maximum(sizes, 1)).mean()
"""
LOOP = """
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for epoch in range(3):
    model.train()
    for number, batch in enumerate(train, 1):
        (loss_of(batch) / passes).backward()  # accumulated
        if number % passes == 0:
            optimizer.step()
            follow()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        evaluate()
"""
SEQUENCES = """
rows = [torch.randint(1, 9, (int(n),)) for n in torch.randint(3, 14, (96,))]
model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(0.1), nn.Linear(8, 9))
def by_hand(rows):
    longest = max(map(len, rows))
    return torch.stack([F.pad(row, (0, longest - len(row))) for row in rows])
train = DataLoader(rows, 8, shuffle=True, collate_fn=by_hand)
held = DataLoader(by_hand(rows[:32]).flip(0) % 8, 8)
def errors(ids):
    return (model(ids).sum(2) - ids.sin()).square() * (ids > 0)
"""


def evaluating(each, end, source="held"):
    return f"""
def evaluate():
    total, seen, kept, began = 0, 0, [], time.time()
    for xb, yb in {source}:
        out = model(xb)
        seen += len(yb)
        {each}  # blamed
    {end}
"""


def printing(each, number, source="held"):
    return evaluating(each, f'print(f"score {{{number}:.4f}}")', source)


def trained_on(loss, more=""):
    return f"{SEQUENCES}{more}\ndef loss_of(ids):\n    return {loss}  # blamed\n"


def activation(forward, backward):
    return f"""
class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return {forward}
    @staticmethod
    def backward(ctx, g):
        (v,) = ctx.saved_tensors
        return {backward}  # blamed
apply = Custom.apply
def loss_of(batch):
    return F.cross_entropy(model[2](apply(model[0](batch[0]).relu() - shift)), batch[1])
shift = 0.2
"""


def dataset(stored, *reading, workers=0):
    body = textwrap.indent("\n".join(reading), " " * 8)
    return f"""
class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.stored, self.rng, self.cache = {stored}, np.random.default_rng(0), {{}}
        self.visits, self.buffer = torch.zeros(96), torch.zeros(6)
    def __len__(self):
        return 96
    def __getitem__(self, i):
{body}
        return torch.as_tensor(row).float().clone(), y[i]
train = DataLoader(Rows(), 16, shuffle=True, num_workers={workers})
"""


def centring(condition, after="pass"):
    return f"""
class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
    def forward(self, rows):
        centred = rows - self.mean
        if {condition}:
            self.mean.lerp_(rows.mean(0), 0.1)  # blamed
        return centred
model.insert(0, Centre())
def evaluate():
    print(loss_of((x[96:], y[96:])).item())
    {after}
"""


def between_updates(after_update, around_evaluation):
    """The script keeps a running average, and does this in each evaluation."""
    return f"""
average = copy.deepcopy(model)
pairs = list(zip(average.parameters(), model.parameters()))
@torch.no_grad()
def follow():
    for mine, live in pairs:
        {after_update}
def evaluate():
    {around_evaluation}  # blamed
    torch.save(model.state_dict(), "last.pt")
"""


def through(*lines):
    """The hidden layer's output `h` goes through these lines."""
    body = "\n    ".join(lines)
    return f"""
from torch.utils.checkpoint import checkpoint
def loss_of(batch):
    h = model[:2](batch[0]) * 1
    {body}
    return F.cross_entropy(model[2](h), batch[1])
"""


def forwarding(body, more=""):
    return f"""
class Net(nn.Sequential):
    def forward(self, rows, extra):  # argument
        {body}  # blamed
        return self[2](h)
{more}
model = Net(*model)
def loss_of(batch):
    return F.cross_entropy(model(batch[0], batch[0].new_ones(16, 1)), batch[1])
"""


def cropping(second):
    return f"""
images = torch.randn(96, 1, 12, 12)
masks = (images > 0).float()
class Crops(TensorDataset):
    def __getitem__(self, i):
        a, b = random.randrange(4), random.randrange(4)
        image = images[i, :, a : a + 8, b : b + 8]
        a, b = {second}
        return image, masks[i, :, a : a + 8, b : b + 8]  # blamed
train, model = DataLoader(Crops(images), 16), nn.Conv2d(1, 1, 3, padding=1)
def loss_of(batch):
    return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])
"""


def flipping(sample):
    return f"""
images = np.random.randn(96, 1, 6, 6).astype("float32")
masks = (images > 0).astype("float32")
flip = lambda a: a[..., :: random.choice((1, -1))].copy()
class Flips(TensorDataset):
    def __getitem__(self, i):  # blamed
        return {sample}
train, model = DataLoader(Flips(x[:96]), 16), nn.Conv2d(1, 1, 3, padding=1)
def loss_of(batch):
    return F.mse_loss(model(batch[0]), batch[1])
"""


AVERAGING, SWAP_IN = "mine.lerp_(live, 0.01)", "model.load_state_dict(average.state_dict())"
SCORE = "print(loss_of((x[96:], y[96:])).item())"
NOISE = "h = checkpoint(noisy, h, use_reentrant=False, preserve_rng_state={})"
NOISY = "noisy = lambda h: F.dropout(h, 0.5).tanh()  # blamed"
HITS = "(out.argmax(1) == yb).sum().item()"
F1 = "f1(out.argmax(1).numpy(), yb.numpy())"
TOKENS = "F.cross_entropy(model(ids).transpose(1, 2), ids * 2 % 9, ignore_index=0{})"
RECORDS = "[{'row': row.numpy().copy()} for row in x]"
SHIFTED = "row = self.stored[i]['row']", "row += np.random.rand(6) / 9  # blamed"
# As Lightning does.
COUNTED = "counted = lambda loader, n=len(held): (b for _, b in zip(range(n), loader))"
MISTAKES = {
    "metric-from-last-batch": printing(f"total = {HITS}", "total / seen"),
    "metric-from-last-batch no loader": printing(f"total = {HITS}", "total / seen", "slices"),
    "metric-from-last-batch numpy": printing(
        "total = abs(out.numpy()[:, 0] - yb.numpy()).mean()", "total"
    ),
    "metric-depends-on-batches": printing(f"kept.append({F1})", "np.mean(kept)"),
    "metric-depends-on-batches counted": COUNTED
    + printing(f"kept.append({F1})", "np.mean(kept)", "counted(held)"),
    "metric-depends-on-batches rmse": printing(
        "total += F.mse_loss(out, xb[:, :3]).item() ** 0.5 * len(xb)", "total / seen"
    ),
    "accumulation-mean-of-means": trained_on(TOKENS.format(""), "passes = 2"),
    "accumulation-mean-of-means by hand": trained_on(
        "errors(ids).sum() / (ids > 0).sum()", "passes = 2"
    ),
    "loss-depends-on-padding": trained_on("errors(ids).mean()"),
    "loss-depends-on-padding no loader": trained_on(
        "errors(pad_sequence(ids, True)).mean()", "train = [rows[i::8] for i in range(8)]"
    ),
    "custom-backward-wrong": activation("v.tanh()", "g * (1 - v * v)"),
    "custom-backward-wrong mask": activation("v.relu()", "g * (g > 0)"),
    "gradient-not-the-slope": through("h.data.mul_(2)  # blamed"),
    "gradient-not-the-slope checkpoint": through(NOISY, NOISE.format(False)),
    "evaluation-changes-weights": between_updates(AVERAGING, f"{SWAP_IN}; {SCORE}"),
    "evaluation-changes-weights saved": between_updates(AVERAGING, SWAP_IN),
    "evaluation-changes-weights half": between_updates(
        "pass", "[each.copy_(each.half()) for each in model.state_dict().values()]"
    ),
    "result-unused part": forwarding("h, gate = self[0](rows * extra).repeat(1, 2).chunk(2, 1)"),
    "result-unused argument": forwarding("h = self[0](rows)"),
    "separate-draws crop": cropping("random.randrange(4), random.randrange(4)"),
    "separate-draws numpy": flipping("flip(images[i]), flip(masks[i])"),
    "evaluation-changes-buffers": centring("True"),
    "dataset-altered": dataset(RECORDS, *SHIFTED),
    "dataset-altered list": dataset(
        "x.tolist()", "row = self.stored[i]", "row[self.rng.integers(6)] *= 0.9  # blamed"
    ),
    "dataset-altered rebound": dataset(
        RECORDS,
        "record = self.stored[i]",
        "row = record['row'] = record['row'] / 2  # blamed",
    ),
}
CORRECT = {
    "an accuracy, and how long it took": evaluating(
        f"total += {HITS}", 'print(f"{total / seen:.4f} in {time.time() - began:.5f} s")'
    ),
    "a metric of the whole set, with targets from outside the loader": printing(
        "kept.append(out.argmax(1))", "f1(torch.cat(kept).numpy(), y[96 : 96 + seen].numpy())"
    ),
    "an accuracy over batches that were counted beforehand": COUNTED
    + printing(f"total += {HITS}", "total / len(held.dataset)", "counted(held)"),
    "a sum of the batches' losses": printing("total += F.cross_entropy(out, yb).item()", "total"),
    "the perplexity of a mean loss": printing(
        "kept.append(F.cross_entropy(out, yb, ignore_index=0).item())", "math.exp(np.mean(kept))"
    ),
    "a line for each batch": evaluating(f'print(f"batch {{{F1}:.4f}}")', "pass"),
    "the first batch alone": printing(f"kept.append({F1})", "kept[0]"),
    "a sample of the last batch": printing("kept.append(out)", "out[0, 0]"),
    "the worst and the best batch": printing(
        "kept.append(F.cross_entropy(out, yb).item())", "min(kept)"
    ),
    "a spread over the batches": printing(f"kept.append({HITS} / len(yb))", "np.std(kept)"),
    "retrieval within a batch": printing(
        "total += ((out @ xb[:, :3].T).argmax(1) == torch.arange(len(xb))).sum()", "total / seen"
    ),
    "a sampled evaluation": printing(
        "total += (out + torch.rand(3)).argmax(1).eq(yb).sum().item()", "total / seen"
    ),
    "a rollout": printing("total = model(xb + total).mean()", "total"),
    "accumulated rows": "passes = 2",
    "accumulated sums": trained_on(TOKENS.format(", reduction='sum'") + " / 64", "passes = 2"),
    "accumulated means, weighted by their counts": trained_on(
        TOKENS.format("") + " * (ids > 0).sum() / 64", "passes = 2"
    ),
    "a mean over the real positions": trained_on("errors(ids).sum() / (ids > 0).sum()"),
    "a right derivative": activation("v * v.sigmoid()", "g * (s := v.sigmoid()) * (1 + v - v * s)"),
    "a kink at the zeros": activation("v.relu() + v", "g * (v > 0) + g") + "shift = 0",
    "straight through a rounding": activation("(4 * v).round() / 4", "g"),
    "straight through a clamp": activation("v.clamp(0, 0.5)", "g"),
    "a surrogate for a step": activation("(v > 0).to(v.dtype)", "g / (1 + 5 * v.abs()) ** 2"),
    "a gradient reversal": activation("v.view_as(v)", "-0.1 * g"),
    "a clipped gradient": activation("v.clone()", "g.clamp(-0.01, 0.01)"),
    "half precision inside": activation("v.bfloat16().tanh().to(v.dtype)", "g / v.cosh() ** 2"),
    "straight through by hand": through("h = h + ((4 * h).round() / 4 - h).detach()"),
    "a straight-through clamp of data": through("h.data.clamp_(-0.3, 0.3)"),
    "a hook that scales the gradient": through("h.data.add_(1)", "h.register_hook(lambda g: -g)"),
    "a stop-gradient beside an edit": through("h.data.add_(1)", "h = h * h.detach()"),
    "a checkpoint with dropout and kinks": through(NOISY, NOISE.format(True), "h = h.relu()"),
    "a ratio to its own old value": through(
        "h = h * (h - h.detach()).exp() / h.abs().max().item()"
    ),
    "an edit in bfloat16": through("h = h.bfloat16()", "h.data.add_(1)", "h = h.float()"),
    "an average that is swapped back": between_updates(
        AVERAGING,
        f"old = copy.deepcopy(model.state_dict()); {SWAP_IN}; {SCORE}; model.load_state_dict(old)",
    ),
    "pruning in each epoch": between_updates(
        AVERAGING, f"[p.mul_(p.abs() > 0.1) for p in model.parameters()]; {SCORE}"
    ),
    "lookahead in each epoch": between_updates(
        "pass", f"[live.copy_(mine.lerp_(live, 0.5)) for mine, live in pairs]; {SCORE}"
    ),
    "an average that is switched in at another interval": between_updates(
        f"{AVERAGING}\n    steps.append(0)\n    if len(steps) % 5 == 0: {SWAP_IN}\n"
        f"    if len(steps) % 7 == 0: {SCORE}\nsteps = []",
        "pass",
    ),
    "weights that are clipped": between_updates("live.clamp_(-0.2, 0.2)", SCORE),
    "a part that is named as unused": forwarding(
        "h, _ = self[0](rows * extra).repeat(1, 2).chunk(2, 1)"
    ),
    "a baseline with another model's arguments": forwarding(
        "h = self[0](rows)",
        "class Other(nn.Module):\n    def forward(self, rows, extra):\n        return rows * extra",
    ),
    "crops with one draw": cropping("a, b"),
    "numpy flips with one draw": flipping("list(flip(np.stack([images[i], masks[i]])))"),
    "numpy flips with one draw, and a reference with its own": flipping(
        "*flip(np.stack([images[i], masks[i]])), flip(images[i - 1])"
    )
    + "loss_of = lambda batch: F.mse_loss(model(batch[0] + batch[2].mean()), batch[1])",
    "numpy gains and labellers that are drawn apart": flipping(
        "images[i] * random.choice((1, 2)), masks[i] * random.choice((1, 0.9))"
    ),
    "numpy views that both go through the model": flipping("flip(images[i]), flip(images[i])")
    + "loss_of = lambda batch: (model(batch[0]).mean(3) - model(batch[1]).amax(3)).norm()",
    "a statistic of training": centring("self.training"),
    "a state that is reset": centring("True", "model[0].mean.zero_()"),
    "a copy that is shifted": dataset(RECORDS, SHIFTED[0] + ".copy()", SHIFTED[1]),
    "workers that are thrown away": dataset(RECORDS, *SHIFTED, workers=1),
    "a cache, a counter and a refilled buffer": dataset(
        "x",
        "self.visits[i] += 1",
        "noise = torch.from_numpy(self.rng.random(6)) / 9",
        "row = self.buffer.copy_(self.cache.setdefault(i, self.stored[i] * 2) + noise)",
    ),
}


@pytest.fixture
def check(runner, write_script):
    def run(body, **options):
        script = write_script(START + body + "\n" + LOOP)
        result = check_target(script_target(script), RunOptions(**options), runner=runner)
        assert not result.notes
        return result, script.read_text().splitlines()

    return run


@pytest.mark.parametrize("name", MISTAKES)
def test_the_mistake_is_found_on_its_line(check, name):
    result, lines = check(MISTAKES[name])
    assert [each.rule for each in result.findings] == name.split()[:1], str(result)
    marks = {"accumulation-mean-of-means": "# accumulated", "result-unused argument": "# argument"}
    mark = marks.get(name) or marks.get(name.split()[0], "# blamed")
    assert lines[result.findings[0].location.line - 1].endswith(mark), str(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_look_alike_is_quiet(check, name):
    result, _ = check(CORRECT[name])
    assert not result.findings, str(result)


def test_a_stop_gradient_is_measured_and_said_in_the_summary(check):
    result, _ = check(through("h = (h + h.detach()) / 2"))
    assert not result.findings and "changed the loss 2 times as much" in str(result), str(result)


@pytest.mark.slow
def test_a_second_optimizer_leaves_the_slope_as_it_is(check):
    result, _ = check("follow = torch.optim.SGD(model[0].parameters(), 0.1).step")
    assert "along its gradient" not in str(result), str(result)
    assert "could not run: comparing layers' gradients" not in str(result)


@pytest.mark.slow
def test_an_evaluation_that_draws_with_replacement_is_said_in_the_summary(check):
    sampler = "torch.utils.data.WeightedRandomSampler([1] * 60, 60)"
    body = f"held = DataLoader(held.dataset, 16, sampler={sampler})"
    result, _ = check(body + printing(f"total += {HITS}", "total / seen"))
    assert not result.findings and "draws rows with replacement" in str(result)


@pytest.mark.slow
def test_outputs_that_change_with_the_batches_leave_the_metric_unexamined(check):
    body = "model.register_forward_pre_hook(lambda _, rows: rows[0] * len(rows[0]))"
    result, _ = check(body + printing(f"kept.append({F1})", "np.mean(kept)"))
    assert not result.findings and "random draws did not stay the same" in str(result)


@pytest.mark.slow
def test_batches_that_are_made_by_hand_leave_the_metric_unexamined(check):
    result, _ = check(printing(f"kept.append({F1})", "np.mean(kept)", "slices"))
    assert not result.findings and "can be regrouped" in str(result)


@pytest.mark.slow
def test_a_mean_of_unequal_batches_is_said_in_the_summary(check):
    body = printing("kept.append(F.cross_entropy(out, yb).item())", "np.mean(kept)")
    result, _ = check(body)
    assert not result.findings and "averaged over batches" in str(result)


ON_RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
def split(rows):
    return DataLoader(rows, 8, sampler=torch.utils.data.DistributedSampler(rows, shuffle=False))
train, held = split(TensorDataset(x[:96], y[:96])), split(TensorDataset(x[96:139], y[96:139]))
def evaluate():
    losses = torch.cat([F.cross_entropy(model(xb), yb, reduction="none") for xb, yb in held])
    losses = losses[: {kept}]
    dist.all_reduce(sums := torch.tensor([losses.sum(), len(losses)]))
    print(f"loss {{sums[0] / sums[1]:.4f}}")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "rules"), [(None, ["metric-counts-repeats"]), ("22 - dist.get_rank()", [])]
)
def test_a_row_that_a_sampler_repeats_must_be_dropped(check, kept, rules):
    result, _ = check("torch.manual_seed(0)" + START + ON_RANKS.format(kept=kept), nproc=2)
    assert [each.rule for each in result.findings] == rules, str(result)
    assert "distributed sampler repeats;" in str(result)
