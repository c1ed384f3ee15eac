"""The replay experiments on real models: each mistake, beside correct models that look like it."""

import textwrap

import pytest

from buglab.analysis.overview import Span, overview_of
from buglab.analysis.run import Run
from buglab.rules import apply_rules
from buglab.trace.experiments import Attempt, Experiment, Obstacle

SCRIPT = """
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
B, T, V, D = 6, 10, 13, 8
future = torch.ones(T, T).triu(1).bool()
def text(): return torch.randint(1, V, (B, T + 1))
def padded(): return text()[:, 1:] * (torch.arange(T) < torch.arange(3, 3 + B)[:, None])
def labels(): return torch.randint(V, (B,))
def encoder(**options): return nn.TransformerEncoderLayer(D, 2, 16, **options)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(V, D, 0), nn.Linear(D, D), nn.Linear(D, V)
        self.attend = encoder(batch_first=True)
{layers}
    def forward(self, x, other=None):
{forward}
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(4):
{loss}
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    model.eval()
    with torch.no_grad():
{evaluation}
    model.train()
print(loss.item(), torch.rand(1).item())
"""
NEXT = "s = text(); loss = F.cross_entropy(model(s[:, :-1]).flatten(0, 1), s[:, 1:].flatten())"
BY_HAND = "s = text(); loss = -model(s[:, :-1]).log_softmax(-1).gather(2, s[:, 1:, None]).mean()"
CLASSIFY = "loss = F.cross_entropy(model(text()[:, 1:]), labels())"
PADDED = "loss = F.cross_entropy(model(padded()), labels())"
SCORES = "h = self.embed(x)\nscores = self.mix(h) @ h.mT\n"
ATTENDED = "h = self.attend(self.embed(x), src_key_padding_mask=x == 0)\n"
POOL = "return self.head((h * (x != 0)[..., None]).sum(1) / (x != 0).sum(1, keepdim=True))"
TIED = "return self.mix(self.embed(x)).mean(1) @ self.tied"
CACHE = """
if self.training: return self.head(self.mix(self.embed(x)).mean(1))
if self.merged is None:
    self.merged = self.head.weight @ self.mix.weight  # blamed
return self.embed(x).mean(1) @ self.merged.T
"""


def script(forward, loss, layers=""):
    parts = {"forward": (forward, 8), "layers": (layers, 8), "loss": (loss, 4)}
    parts["evaluation"] = loss, 8
    return SCRIPT.format(
        **{name: textwrap.indent(code.strip(), " " * n) for name, (code, n) in parts.items()}
    )


FAULTY = {
    "no causal mask": (
        "future-tokens-seen",
        script("h = self.attend(self.embed(x))  # blamed\nreturn self.head(h)", NEXT),
    ),
    "a mask that is one place late": (
        "future-tokens-seen",
        script(
            SCORES + "scores = scores.masked_fill(future.triu(2), -torch.inf)  # blamed\n"
            "return self.head(scores.softmax(-1) @ h)",
            NEXT,
        ),
    ),
    "a convolution padded on both sides": (
        "future-tokens-seen",
        script(
            "return self.head(self.conv(self.embed(x).mT).relu().mT)",
            NEXT,
            "self.conv = nn.Conv1d(D, D, 3, padding=1)  # blamed",
        ),
    ),
    "padding on both sides before a convolution": (
        "future-tokens-seen",
        script(
            "h = F.pad(self.embed(x).mT, (1, 1))  # blamed\nreturn self.head(self.conv(h).mT)",
            NEXT,
            "self.conv = nn.Conv1d(D, D, 3)",
        ),
    ),
    "a convolution that is cut on the wrong side": (
        "future-tokens-seen",
        script(
            "h = self.conv(self.embed(x).mT)\nh = h[..., 2:]  # blamed\nreturn self.head(h.mT)",
            NEXT,
            "self.conv = nn.Conv1d(D, D, 3, padding=2)",
        ),
    ),
    "a mask whose result is dropped, under a loss that is written by hand": (
        "future-tokens-seen",
        script(
            SCORES + "scores.masked_fill(future, -torch.inf)  # blamed\n"
            "return self.head(scores.softmax(-1) @ h)",
            BY_HAND,
        ),
    ),
    "a model that shifts its labels and returns only its loss": (
        "future-tokens-seen",
        script(
            "h = self.rnn(self.embed(x))[0]\n"
            "return F.cross_entropy(self.head(h)[:, :-1].mT, other[:, 1:])",
            "s = text(); loss = model(other=s.clone(), x=s)",
            "self.rnn = nn.GRU(D, D // 2, batch_first=True, bidirectional=True)  # blamed",
        ),
    ),
    "a recurrent layer without batch_first": (
        "rows-mixed",
        script(
            "return self.head(self.rnn(self.embed(x))[0][:, -1])",
            CLASSIFY,
            "self.rnn = nn.LSTM(D, D)  # blamed",
        ),
    ),
    "a model with a generator of its own": (
        "rows-mixed",
        script(
            "h = self.embed(x) + torch.rand(D, generator=self.own)\n"
            "return self.head(self.rnn(h)[0][:, -1])",
            CLASSIFY,
            "self.own = torch.Generator()\nself.rnn = nn.LSTM(D, D)  # blamed",
        ),
    ),
    "a stack of encoders without batch_first": (
        "rows-mixed",
        script(
            "return self.head(self.stack(self.embed(x)).mean(1))",
            CLASSIFY,
            "layer = nn.TransformerEncoderLayer(D, 2, 16)  # blamed\n"
            "self.stack = nn.TransformerEncoder(layer, 2)",
        ),
    ),
    "final states joined by view": (
        "rows-mixed",
        script(
            "_, last = self.rnn(self.embed(x))\nh = last.view(B, -1)  # blamed\n"
            "return self.head(h)",
            CLASSIFY,
            "self.rnn = nn.GRU(D, D // 2, batch_first=True, bidirectional=True)",
        ),
    ),
    "attention pooling over the batch": (
        "rows-mixed",
        script(
            "h = self.embed(x)\nweights = self.mix(h).softmax(0)  # blamed\n"
            "return self.head((weights * h).sum(1))",
            CLASSIFY,
        ),
    ),
    "a mean over the padding": (
        "padding-has-effect",
        script(ATTENDED + "h = h.mean(1)  # blamed\nreturn self.head(h)", PADDED),
    ),
    "scores that are multiplied by the mask": (
        "padding-has-effect",
        script(
            "h = self.embed(x)\nscores = self.mix(h).sum(2) * (x != 0)  # blamed\n"
            "weights = scores.softmax(1)\nreturn self.head((weights[..., None] * h).sum(1))",
            PADDED,
        ),
    ),
    "tied weights that are copied once": (
        "stale-weights",
        script(TIED, CLASSIFY, "self.tied = self.embed.weight.t().contiguous()  # blamed"),
    ),
    "attention without the mask": (
        "padding-has-effect",
        script("h = self.attend(self.embed(x))  # blamed\n" + POOL, PADDED),
    ),
    "an inverted mask": (
        "padding-has-effect",
        script(
            SCORES + "scores = scores.masked_fill((x != 0)[:, None], -1e9)  # blamed\n"
            "h = scores.softmax(-1) @ h\n" + POOL,
            PADDED,
        ),
    ),
    "an inverted mask beside a causal one": (
        "padding-has-effect",
        script(
            "h = self.attend(self.embed(x), future, src_key_padding_mask=x != 0)  # blamed\n"
            "return self.head(h)",
            "s = padded(); loss = F.cross_entropy(model(s).mT, s % 2)",
        ),
    ),
    "merged weights that are never cleared": (
        "stale-weights",
        script(CACHE, CLASSIFY, "self.merged = None"),
    ),
    "autocast around the loop": (
        "stale-weights",
        script("return self.head(self.embed(x).mean(1))", CLASSIFY).replace(
            "for step", "torch.autocast('cpu').__enter__()  # blamed\nfor step"
        ),
    ),
}

CORRECT = {
    "a causal model": (
        Attempt(Experiment.LATER_TOKENS),
        script("return self.head(self.attend(self.embed(x), future))", NEXT),
    ),
    "a causal model under a loss that is written by hand": (
        Attempt(Experiment.LATER_TOKENS),
        script("return self.head(self.attend(self.embed(x), future))", BY_HAND),
    ),
    "an autoencoder under a loss that is written by hand": (
        Attempt(Experiment.LATER_TOKENS, Obstacle.NO_NEXT_TOKEN),
        script("return self.head(self.attend(self.embed(x)))", BY_HAND.replace("1:", ":-1")),
    ),
    "a causal model with one target in each of a few rows": (
        Attempt(Experiment.LATER_TOKENS),
        script(
            "return self.head(self.attend(self.embed(x), future[:3, :3]))",
            "s = torch.randint(V, (12, 4)); y = s[:, 1:].clone(); y[:, 0] = -1\n"
            "loss = F.cross_entropy(model(s[:, :-1]).mT, y, ignore_index=-1)",
        ),
    ),
    "a prefix language model": (
        Attempt(Experiment.LATER_TOKENS),
        script(
            "return self.head(self.attend(self.embed(x), future & (torch.arange(T) >= 4)))",
            "s = text(); y = s[:, 1:].masked_fill(torch.arange(T) < 3, -100)\n"
            "loss = F.cross_entropy(model(s[:, :-1]).mT, y)",
        ),
    ),
    "a masked language model": (
        Attempt(Experiment.LATER_TOKENS, Obstacle.NO_NEXT_TOKEN),
        script(
            "return self.head(self.attend(self.embed(x)))",
            "s = text(); loss = F.cross_entropy(model(s * (torch.rand(s.shape) > 0.2)).mT, s)",
        ),
    ),
    "an encoder-decoder that copies": (
        Attempt(Experiment.LATER_TOKENS),
        script(
            "return self.head(self.decode(self.embed(other), self.attend(self.embed(x)), future))",
            "s = text(); loss = F.cross_entropy(model(s[:, :-1], s[:, :-1]).mT, s[:, 1:])",
            "self.decode = nn.TransformerDecoderLayer(D, 2, 16, batch_first=True)",
        ),
    ),
    "a time-major language model": (
        Attempt(Experiment.OTHER_ROWS),
        script(
            "return self.head(self.rnn(self.embed(x))[0]).view(-1, V)",
            "s = text().T; loss = F.cross_entropy(model(s[:-1]), s[1:].flatten())",
            "self.rnn = nn.LSTM(D, D)",
        ),
    ),
    "a graph network": (
        Attempt(Experiment.OTHER_ROWS, Obstacle.NO_SEPARATE_ROWS),
        script(
            "h = self.mix(x)\nreturn self.head(h.index_add(0, other[0], h[other[1]]))",
            "loss = F.cross_entropy(model(torch.randn(B, D), torch.randint(B, (2, 20))), labels())",
        ),
    ),
    "in-batch negatives": (
        Attempt(Experiment.OTHER_ROWS, Obstacle.NO_SEPARATE_ROWS),
        script(
            "h = self.embed(x).mean(1)\nreturn self.mix(h) @ h.T",
            "loss = F.cross_entropy(model(text()), torch.arange(B))",
        ),
    ),
    "one set whose members see its mean": (
        Attempt(Experiment.OTHER_ROWS, Obstacle.NO_SEPARATE_ROWS),
        script(
            "return self.head(x + self.mix(x).mean(0))",
            "loss = F.cross_entropy(model(torch.randn(B, D)), labels())",
        ),
    ),
    "masked attention and pooling": (Attempt(Experiment.PADDING), script(ATTENDED + POOL, PADDED)),
    "a sum of embeddings whose padding is zero": (
        Attempt(Experiment.PADDING),
        script("return self.head(self.embed(x).sum(1) / (x != 0).sum(1, keepdim=True))", PADDED),
    ),
    "tied weights that are a view, beside a copy that is frozen and one that is not used": (
        Attempt(Experiment.CURRENT_WEIGHTS),
        script(
            TIED + " @ self.frozen @ self.tied",
            CLASSIFY,
            "self.tied = self.embed.weight.t(); self.first = self.embed.weight.clone()\n"
            "self.frozen = self.embed.weight.detach().clone()",
        ),
    ),
    "merged weights that training clears": (
        Attempt(Experiment.CURRENT_WEIGHTS),
        script("if self.training: self.merged = None" + CACHE, CLASSIFY, "self.merged = None"),
    ),
    "autocast around a loop that clears its cache": (
        Attempt(Experiment.CURRENT_WEIGHTS),
        script("return self.head(self.attend(self.embed(x)).mean(1))", CLASSIFY)
        .replace("for step", "torch.autocast('cpu').__enter__()\nfor step")
        .replace("optimizer.step()", "optimizer.step(); torch.clear_autocast_cache()"),
    ),
    "a causal model that counts its calls": (
        Attempt(Experiment.LATER_TOKENS),
        script(
            "self.calls += 1\nreturn self.head(self.attend(self.embed(x) * self.calls, future))",
            NEXT,
            "self.calls = 0",
        ),
    ),
    "a causal model that counts its calls in its class": (
        Attempt(Experiment.LATER_TOKENS, Obstacle.NOT_REPEATABLE),
        script(
            "Net.calls += 1\nreturn self.head(self.attend(self.embed(x), future)) * Net.calls",
            NEXT,
            "Net.calls = 0",
        ),
    ),
    "a model that raises in eval mode": (
        Attempt(Experiment.OTHER_ROWS, Obstacle.REPLAY_RAISED, "AssertionError: no"),
        script(
            "assert self.training, 'no'\nreturn self.head(self.embed(x).mean(1))", CLASSIFY
        ).replace("model.eval()", "pass"),
    ),
}
RULES = {name for name, _ in FAULTY.values()}


def findings_in(trace):
    assert trace.outcome.status == "finished", trace.outcome.traceback
    assert trace.notes == []
    results = apply_rules(Run(trace))
    assert results.failures == {}
    return [(each.rule, each.site.text) for each in results.findings if each.rule in RULES]


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_found_on_the_line_to_fix(inspected_trace_of, name):
    rule, source = FAULTY[name]
    trace = inspected_trace_of(source)
    found = [(each, "# blamed" in line) for each, line in findings_in(trace)]
    assert found == [(rule, True)], (trace.dependences, trace.attempts)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_that_looks_alike_has_no_finding(inspected_trace_of, name):
    attempt, source = CORRECT[name]
    trace = inspected_trace_of(source)
    assert findings_in(trace) == []
    assert attempt in trace.attempts


def test_rows_are_counted_along_the_axis_that_keeps_them_apart(inspected_trace_of):
    trace = inspected_trace_of(CORRECT["a time-major language model"][1])
    assert overview_of(Run(trace), []).rows_evaluated == Span(6, 6)


def test_replays_leave_the_run_and_its_trace_as_they_were(trace_of, inspected_trace_of):
    layers = """
self.norm, self.seen, self.own = nn.BatchNorm1d(D), [], torch.Generator().manual_seed(1)
self.rng = np.random.default_rng(2)
self.register_buffer("calls", torch.ones(()))
self.mix = nn.utils.spectral_norm(self.mix)
self.embed.max_norm = 1.0
self.head.register_forward_hook(lambda *call: hooked.append(len(hooked)))
"""
    forward = """
global passes
passes += 1; Net.count += 1; self.calls += 1; self.seen.append(passes)
print("pass", passes, Net.count, self.calls, self.seen, hooked, self.training)
warnings.warn("once")
noise = random.random() + np.random.rand() + self.rng.random() + torch.rand(1, generator=self.own)
h = F.dropout(self.attend(self.mix(self.embed(x))), 0.1).mT
h = F.batch_norm(h, self.norm.running_mean, self.norm.running_var, training=True).mT
print(self.norm.running_mean.sum().item())
return self.head(h * self.calls + noise)
"""
    source = "import random, warnings, numpy as np\nhooked, passes = [], 0"
    source += script(forward, NEXT, layers).replace("model = Net()", "Net.count = 0; model = Net()")
    plain, replayed = trace_of(source), inspected_trace_of(source)
    # It has generators and counters of its own, so it is replayed on copies.
    assert Experiment.LATER_TOKENS in [each.experiment for each in replayed.dependences]
    assert replayed.outcome.status == "finished"
    assert replayed.output == plain.output
    kinds = set(map(type, plain.events))  # the other experiments add kinds of their own
    assert [each for each in replayed.events if type(each) in kinds] == plain.events


TRAINER = """
import torch
from transformers import BertConfig, BertLMHeadModel, Trainer, TrainingArguments
torch.manual_seed(0)
rows = []
for length in torch.randint(5, 13, (32,)):
    mask = (torch.arange(12) < length).long()
    ids = torch.randint(1, 20, (12,)) * mask
    rows.append({"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)})
for is_decoder in (True, False):
    config = BertConfig(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
                        intermediate_size=16, is_decoder=is_decoder)
    arguments = TrainingArguments("out", max_steps=3, save_strategy="no", report_to=[])
    Trainer(BertLMHeadModel(config), arguments, train_dataset=rows).train()
"""
LIGHTNING = """
import lightning, torch
from torch import nn
class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.rnn = nn.GRU(4, 4)  # blamed
    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])
    def training_step(self, x, _):
        return nn.functional.cross_entropy(self(x).mT, x % 2)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = torch.utils.data.DataLoader(torch.randint(9, (24, 5)), batch_size=6)
lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Tagger(), loader)
"""


@pytest.mark.slow
def test_under_trainer_only_the_model_that_is_no_decoder_sees_later_tokens(inspected_trace_of):
    trace = inspected_trace_of(TRAINER, device="cpu")
    assert [rule for rule, _ in findings_in(trace)] == ["future-tokens-seen"], trace.attempts
    assert [each.model for each in trace.dependences] == [len(trace.models) - 1]
    assert {Attempt(Experiment.PADDING), Attempt(Experiment.OTHER_ROWS)} <= set(trace.attempts)


@pytest.mark.slow
def test_under_lightning_the_loader_tells_which_axis_holds_the_rows(inspected_trace_of):
    trace = inspected_trace_of(LIGHTNING, device="cpu")
    assert [(rule, "# blamed" in line) for rule, line in findings_in(trace)] == [
        ("rows-mixed", True)
    ]
