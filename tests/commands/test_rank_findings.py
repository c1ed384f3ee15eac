"""The rules for ranks on real jobs: one correct script, and edits to it."""

import json
from pathlib import Path

import pytest
from edits import replaced

import buglab
from buglab.commands.formats import render
from buglab.errors import CannotJudge
from buglab.trace.experiments import Experiment, Obstacle
from buglab.trace.ranks import Collective, Draw

pytestmark = pytest.mark.slow

SCRIPT = """
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(1)
inputs = torch.randn(94, 6)
classes = (inputs[:, 0] + inputs[:, 1] * inputs[:, 2] > 0).long()
data, held = TensorDataset(inputs[:64], classes[:64]), TensorDataset(inputs[64:], classes[64:])
net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 2))
model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        # before the step
        opt.step()
    right = 0
    with torch.no_grad():
        for x, y in DataLoader(held, 5, sampler=DistributedSampler(held, shuffle=False)):
            right += (model(x).argmax(1) == y).sum().item()
    total = torch.tensor(float(right))
    dist.all_reduce(total)
    if rank == 0:
        print(f"epoch {epoch} accuracy {total / 30:.4f}")
    # after the epoch
"""
WRAPPER = "nn.parallel.DistributedDataParallel(net)"
UNWRAPPED = {WRAPPER: "net"}
SHARDED = {WRAPPER: "__import__('torch.distributed.fsdp').distributed.fsdp.fully_shard(net)"}
KEEP_LOSS = {"F.cross_entropy(model(x), y).back": "(loss := F.cross_entropy(model(x), y)).back"}
RENAMED = "torch.save(net.state_dict(), f'{rank}.tmp') or os.replace(f'{rank}.tmp', 'last.pt')"
SUM_LOSS = "dist.all_reduce(loss := loss.detach().clone())"


def before_step(*lines):
    return {"# before the step": "\n        ".join(lines)}


def after_epoch(*lines):
    return {"# after the epoch": "\n    ".join(lines)}


def save_and_load(between, save="torch.save(net.state_dict(), 'last.pt')"):
    """The reader may lose the race, and then meets no file, or half of one."""
    return {"import torch,": "import contextlib, os, torch,"} | after_epoch(
        f"rank or {save}",
        between,
        "with contextlib.suppress(Exception):",
        "    torch.load('last.pt')  # blamed",
    )


def edited(edits):
    return replaced(SCRIPT, edits.items(), count=1)


def labelled(names):
    """Make the classes from two words, through a list of the distinct ones."""
    words = "words = [['cat', 'dog'][each] for each in classes]"
    ids = "classes = torch.tensor([names.index(word) for word in words])"
    return {"data, held =": f"{words}\n{names}\n{ids}\ndata, held ="}


# The rules that an edit must give, in order. Each is on a line that ends in `# blamed`.
FAULTY = {
    "a forward pass round the wrapper": (
        ["gradients-not-averaged"],
        {"model(x), y).backward()": "net(x), y).backward()  # blamed"},
    ),
    "an edit on one rank, and one file for all": (
        ["replicas-start-apart", "ranks-write-one-file"],
        {"opt = ": "if rank == 0:\n    nn.init.normal_(net[2].weight)  # blamed\nopt = "}
        | after_epoch("with open('last.txt', 'w') as file:  # blamed", "    file.write('done')"),
    ),
    "a rate set on one rank, and no set_epoch": (
        ["replicas-drift", "sampler-epoch-stuck"],
        {"sampler.set_epoch(epoch)": "pass", "in loader:": "in loader:  # blamed"}
        | after_epoch("if rank == 0:", "    opt.param_groups[0]['lr'] *= 0.5  # blamed"),
    ),
    "summed gradients, and one rank's accuracy": (
        ["gradients-misscaled", "metric-from-one-rank"],
        UNWRAPPED
        | before_step("for p in net.parameters():", "    dist.all_reduce(p.grad)  # blamed")
        | {'{total / 30:.4f}")': '{right / 15:.4f}")  # blamed'},
    ),
    "a clip and a checkpoint of shards": (
        ["clip-on-shards", "checkpoint-of-one-shard"],
        SHARDED
        | before_step(
            "shards = [p.grad.to_local() for p in model.parameters()]",
            "norm = torch.cat([shard.flatten() for shard in shards]).norm()",
            "torch._foreach_mul_(shards, (0.1 / norm).clamp(max=1))  # blamed",
        )
        | after_epoch(
            "state = model.state_dict()", "rank or torch.save(state, 'last.pt')  # blamed"
        ),
    ),
    "a collective on one rank, and noise from one seed": (
        ["collectives-mismatched", "ranks-share-noise"],
        {"seed(1)": "seed(1)  # blamed", "model(x), y)": "model(x + torch.randn_like(x)), y)"}
        | after_epoch(
            "if rank == 0:",
            "    dist.all_reduce(total)  # blamed",
            "dist.all_reduce(total)",
            "if rank == 1:",
            "    dist.all_reduce(total)",
        ),
    ),
    "an optimizer before sharding, and no sampler": (
        ["optimizer-before-sharding", "ranks-share-data"],
        {
            "model = ": "opt = torch.optim.SGD(net.parameters(), lr=0.1)  # blamed\nmodel = ",
            "opt = torch.optim.SGD(model.parameters(), lr=0.1)": "",
            "8, sampler=sampler)": "8, shuffle=True)  # blamed",
        }
        | SHARDED,
    ),
    "a head that one rank skips, and parts of one order that overlap": (
        ["gradients-not-averaged", "ranks-share-data"],
        {
            WRAPPER: "nn.ModuleList([net, nn.Linear(2, 2), nn.Linear(2, 2)])",
            "    for x, y in loader:\n": "    order = torch.randperm(64)\n"
            "    for rows in order[8 * rank :][:56].split(8):  # blamed\n"
            "        x, y = inputs[rows], classes[rows]\n",
            "model(x), y)": "model[1 + (rank + epoch) % 2](net(x)), y)",
            "model(x).argmax": "net(x).argmax",
        }
        | before_step(
            "for p in (p for p in model.parameters() if p.grad is not None):",
            "    dist.all_reduce(p.grad.div_(world))  # blamed",
        ),
    ),
    "a sampler for more ranks than there are": (
        ["samples-left-out"],
        {"DistributedSampler(data)": "DistributedSampler(data, 4, rank)  # blamed"},
    ),
    "a sum of the ranks' losses, printed as their mean": (
        ["metric-misscaled"],
        KEEP_LOSS | after_epoch(SUM_LOSS, "rank or print(f'loss {loss:.4f}')  # blamed"),
    ),
    "labels in the order of a set": (
        ["ranks-order-sets-differently"],
        labelled("distinct = {word for word in words} - {'?'}\nnames = list(distinct)  # blamed"),
    ),
    "a load that does not wait for the save": (
        ["file-loaded-too-early"],
        save_and_load("pass"),
    ),
    "a load that does not wait for the rename": (
        ["file-loaded-too-early"],
        save_and_load("pass", RENAMED),
    ),
}
CORRECT = {
    "the mean of the ranks' losses": KEEP_LOSS
    | after_epoch(SUM_LOSS, "rank or print(f'loss {loss / world:.4f}')"),
    "a set that is sorted": labelled("names = list(set(words))\nnames.sort()"),
    "rank 0's order of a set, sent to all": labelled(
        "names = list(set(words))\ndist.broadcast_object_list(names)"
    ),
    "a barrier between the save and the load": save_and_load("dist.barrier()"),
    "every rank renames its own copy into place": save_and_load(f"rank and ({RENAMED})", RENAMED),
    "summed gradients under Adam": UNWRAPPED
    | {"SGD(model.parameters(), lr=0.1)": "Adam(model.parameters(), lr=0.01)"}
    | before_step("for p in net.parameters():", "    dist.all_reduce(p.grad)"),
    "each rank shuffles the whole set": {
        "8, sampler=sampler)": "8, shuffle=True, generator=torch.Generator().manual_seed(rank))"
    },
    "a head that each rank trains and saves for itself": {
        "opt = torch.optim.SGD(model.parameters()": "head = nn.Linear(2, 2)\n"
        "opt = torch.optim.SGD([*model.parameters(), *head.parameters()]",
        "model(x), y)": "head(model(x)), y)",
    }
    | after_epoch("torch.save(head.state_dict(), f'head-{rank}.pt')"),
    "the training set, scored in parts": {
        "held, 5, sampler=DistributedSampler(held,": "data, 5, sampler=DistributedSampler(data,",
        "total / 30": "total / 64",
    },
    "rank 0's progress through its part": {
        "            right += ": "            loss = F.cross_entropy(model(x), y).item()\n"
        "            rank or print(f'batch loss {loss:.4f}')\n            right += "
    },
    "local SGD through a flat copy": UNWRAPPED
    | after_epoch(
        "flat = nn.utils.parameters_to_vector(net.parameters()).detach()",
        "dist.all_reduce(flat)",
        "nn.utils.vector_to_parameters(flat / world, net.parameters())",
    ),
    "a clip of the whole, and a file for each rank": SHARDED
    | before_step("nn.utils.clip_grad_norm_(model.parameters(), 0.1)")
    | after_epoch("torch.save(model.state_dict(), f'last-{rank}.pt')"),
}


@pytest.fixture
def check(write_script):
    return lambda edits, nproc=2, **options: buglab.check(
        write_script(edited(edits)), nproc=nproc, **options
    )


@pytest.mark.parametrize("name", FAULTY)
def test_each_mistake_is_found_on_its_line(check, name):
    rules, edits = FAULTY[name]
    result = check(edits)
    assert [found.rule for found in result.findings] == rules
    assert all(found.location.source.endswith("# blamed") for found in result.findings)
    assert result.notes == ()


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_job_has_no_finding(check, name):
    assert check(CORRECT[name]).findings == ()


def test_diff_sees_a_dependence_on_set_order_that_one_hash_seed_hides(write_script):
    # Rank 0's order is what every forked rank has, so the two scripts train alike here.
    sent = "names = list(set(words))\ndist.broadcast_object_list(names)"
    old = write_script(edited(labelled(sent)), "old.py")
    result = buglab.diff(old, write_script(edited(labelled("names = list(set(words))"))), nproc=2)
    assert not result.same and result.findings[0].rule == "ranks-order-sets-differently"


def test_a_script_with_no_unsorted_set_costs_no_run_with_reversed_sets(check, jobs):
    assert check(labelled("names = sorted(set(words))")).clean
    assert not any(job.reverse_sets for job in jobs)


def test_ranks_with_one_hash_seed_may_depend_on_the_order_of_a_set(check, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert check(labelled("names = list(set(words))")).clean


def test_the_summary_says_what_three_ranks_did(check):
    result = check({}, nproc=3)
    ranks = json.loads(render(result, "json"))["summary"]["ranks"]
    assert result.findings == ()
    assert (ranks["updates"], ranks["rows_trained"]) == ([9] * 3, [66] * 3)
    assert (ranks["replicated"], ranks["parted_at"], ranks["distance"]) == (4, None, 0)
    assert ranks["collectives"]["all_reduce"] == 9 + 3  # DDP's, and the script's


def test_a_finding_names_its_ranks_in_every_format_and_on_the_page(check, open_page):
    edits = {"model(x), y)": "net(x), y)", "torch.no_grad()": "torch.set_grad_enabled(rank > 0)"}
    result = check(edits | {"(model(x).argmax": "(net(x).argmax"}, nproc=3, out="run.html")
    found = {each["rule"]: each["ranks"] for each in json.loads(render(result, "json"))["findings"]}
    assert found == {"gradients-not-averaged": [0, 1, 2], "graph-in-evaluation": [1, 2]}
    for form in ("text", "github", "junit"):
        assert "ranks 1 and 2 of 3" in render(result, form)

    page = open_page(Path("run.html").resolve())
    assert "ranks 1 and 2 of 3" in page.inner_text("#findings")
    page.locator("#ranks .large .plot").scroll_into_view_if_needed()
    chart = page.wait_for_selector("#ranks .large .plot[data-drawn]")
    assert chart.evaluate("plot => new Set(plot.data.map(line => line.y[0])).size") == 3
    assert "Distance between replicas" in page.inner_text("#ranks")


def test_a_job_that_fails_at_a_collective_is_told_where_it_fell_out_of_step(check):
    edits = after_epoch("if rank == 0:", "    dist.all_reduce(total)", "dist.all_reduce(total)")
    with pytest.raises(CannotJudge, match=r"Earlier, at train\.py:32: .* was paired with"):
        check(edits | {"range(3)": "range(1)"})


def test_a_run_that_is_not_judged_has_a_page_that_says_so(check):
    with pytest.raises(CannotJudge, match=r"run\.html"):
        check({"range(3)": "range(0)"}, out="run.html")
    assert "<h1>Not judged.</h1>" in Path("run.html").read_text()


def test_experiments_make_no_collective_and_change_no_weight(trace_of, inspected_trace_of):
    talks = "net.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1)))\nmodel = "
    source = edited({"model = ": talks, "nn.ReLU()": "nn.BatchNorm1d(12), nn.Dropout(0.5)"})
    plain, examined = trace_of(source, nproc=2), inspected_trace_of(source, nproc=2)
    for ours, theirs in zip(plain.ranks, examined.ranks, strict=True):
        assert list(ours.of(Collective)) == list(theirs.of(Collective)) != []
        assert ours.histories == theirs.histories != []
    obstacles = {each.experiment: each.obstacle for each in examined.attempts}
    assert obstacles[Experiment.OTHER_ROWS] is Obstacle.NOT_REPLAYABLE


def test_watching_draws_leaves_them_as_they_were(trace_of):
    expected = "torch.manual_seed(2)\ndraws = [torch.rand(8) for _ in range(12)]\n"
    edits = {"for epoch": f"{expected}own = torch.Generator().manual_seed(2)\nfor epoch"}
    edits |= before_step("assert torch.equal(torch.rand(8, generator=own), draws.pop(0))")
    trace = trace_of(edited(edits), nproc=2)
    assert trace.outcome.status == "finished", trace.outcome.traceback
    assert [draw.seed for draw in trace.of(Draw)] == [2, 2]
