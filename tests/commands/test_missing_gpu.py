"""A script that is written for a GPU, on a machine with none."""

from dataclasses import replace

import pytest

import buglab
from buglab.analysis.endings import stood_in
from buglab.execution import hardware
from buglab.trace import storage
from buglab.trace.events import Forward, Update

pytestmark = pytest.mark.slow

ASKS_FIRST = """\
import torch
torch.manual_seed(0)
amp = torch.cuda.is_available()
device = torch.device("cuda" if amp else "cpu")
model = torch.nn.Linear(8, 1).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(enabled=amp)
for step in range(12):
    x = torch.randn(16, 8, device=device)
    with torch.autocast("cuda", enabled=amp):
        loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
INSISTS = ASKS_FIRST.replace("torch.cuda.is_available()", "True")
NO_UNSCALE = "scaler.unscale_(optimizer)", "pass"


def rules(result):
    return [finding.rule for finding in result.findings]


def test_float16_really_scales_overflows_and_skips(trace_of):
    trace = trace_of(INSISTS, device="cpu")
    assert {forward.autocast for forward in trace.of(Forward)} == {"float16"}
    updates = list(trace.of(Update))
    assert updates[0].skipped and not updates[-1].skipped and updates[-1].scale < updates[0].scale
    assert stood_in(trace) and "cuda" not in trace.environment


@pytest.mark.parametrize(("source", "as_gpu"), [(INSISTS, False), (ASKS_FIRST, True)])
def test_a_missing_unscale_is_found(write_script, source, as_gpu):
    old, new = write_script(source), write_script(source.replace(*NO_UNSCALE), "new.py")
    options = {"device": "cpu", "as_gpu": as_gpu}
    right = buglab.check(old, **options)
    assert right.clean and "the CPU stood in" in str(right) and "disabled" not in str(right)
    assert rules(buglab.check(new, **options)) == ["clip-on-scaled-gradients"]
    assert not buglab.diff(old, new, **options).same


def test_a_disabled_scaler_is_owned_up_to(write_script):
    script = write_script(ASKS_FIRST)
    said = "GradScaler and autocast were disabled, so mixed precision was not examined; --as-gpu"
    checked = buglab.check(script, device="cpu")
    assert any(said in gap for gap in checked.not_reached) and not checked.notes
    assert said in str(buglab.diff(script, script, device="cpu"))


def test_a_script_that_can_do_without_a_gpu_goes_its_own_way(trace_of):
    probing = "import torch\ntry:\n    torch.ones(1).cuda()\nexcept Exception as e:\n    print(e)\n"
    trace = trace_of(probing + ASKS_FIRST, device="cpu")
    assert trace.steps == 12 and not stood_in(trace)


def test_a_script_that_demands_a_gpu_is_told_of_the_flag(cli, write_script):
    demand = "import torch\nassert torch.cuda.is_available(), 'this requires CUDA'\n"
    script = write_script(demand + ASKS_FIRST)
    done = cli("check", script, "--device", "cpu")
    assert done.code == 3 and "--as-gpu" in done.err
    assert cli("check", script, "--as-gpu").code == 0
    assert cli("check", script, "--as-gpu", "--device", "cuda").code == 2


@pytest.mark.parametrize(
    "statement",
    [
        "assert torch.nn.Linear(1, 1).to(0).weight.is_leaf",
        "x.to(d := torch.device(0)); assert isinstance(d, torch.device) and d.type == 'cuda'",
        "torch.randn_like(x, device='cuda:0'), x.new_zeros(1, device=0), x.to(device='cuda')",
        "torch.rand(1, generator=torch.Generator(device='cuda'))",
        "x.type(torch.cuda.FloatTensor), x.type('torch.cuda.LongTensor'), torch.cuda.IntTensor(1)",
        "torch.set_default_device('cuda'); torch.ones(1)",
        "x.cuda()\nwith torch.device('meta'): assert torch.ones(1).is_meta",
        "torch.save([x, torch.device('cuda')], 'x.pt'); torch.load('x.pt', map_location='cuda')",
        "with torch.cuda.stream(s := torch.cuda.Stream()): x.record_stream(s), s.wait_stream(s)",
        "(e := torch.cuda.Event(enable_timing=True)).record(); e.elapsed_time(e)",
        "torch.cuda.reset_peak_memory_stats(); torch.cuda.get_device_properties(0).total_memory",
        "torch.cuda.set_rng_state(torch.cuda.random.get_rng_state())",
        "concurrent.futures.ThreadPoolExecutor().submit(x.cuda).result()",
        "def f(x): return x + torch.zeros(1, device=x.device)\ntorch.jit.script(f)(x.cuda())",
        "x.cuda().add_(1); assert x == 1",
        "y = x.cuda(); kept = y.cpu(); y.add_(1); assert kept == 1 and y.cuda() is y",
        "with torch.autocast('cuda'): torch.nn.LSTM(4, 4).cuda()(torch.ones(3, 2, 4).half())",
    ],
)
def test_the_ways_to_name_a_gpu(trace_of, statement):
    source = f"import concurrent.futures, torch\nx = torch.ones(1)\n{statement}\n"
    trace = trace_of(source, device="cpu")
    assert trace.outcome.status == "finished", trace.outcome.traceback
    assert stood_in(trace) and not trace.probe_faults


def test_a_baseline_remembers_the_flag_and_is_never_mixed(write_script, tmp_path):
    script, told, plain = write_script(ASKS_FIRST), tmp_path / "a.trace", tmp_path / "b.trace"
    buglab.record(script, told, as_gpu=True), buglab.record(script, plain, device="cpu")
    assert buglab.diff(told, script).same
    with pytest.raises(buglab.UsageError, match="recorded without --as-gpu"):
        buglab.diff(plain, script, as_gpu=True)
    with pytest.raises(buglab.UsageError, match="recorded without --as-gpu"):
        buglab.diff(told, plain)
    trace = storage.load(plain)
    plain.write_text(storage.dumps(replace(trace, environment=trace.environment | {"cuda": "13"})))
    with pytest.raises(buglab.CannotJudge, match="the CPU stood in for one"):
        buglab.diff(plain, write_script(INSISTS, "insists.py"))


def test_ranks_that_outnumber_the_gpus_run_on_the_cpu(trace_of, monkeypatch):
    monkeypatch.setattr(hardware, "may_have_gpu", lambda: True)
    source = """\
        import os, torch, torch.distributed as dist
        if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            torch.cuda.device_count, dist.is_nccl_available = (lambda: 1), (lambda: True)
        dist.init_process_group("nccl")
        x = torch.full((1,), dist.get_rank(), device=dist.get_rank() % torch.cuda.device_count())
        dist.recv(x, 1) if dist.get_rank() == 0 else dist.send(x, 0)
        print(x.item())
    """
    trace = trace_of(source, nproc=2)
    assert (trace.outcome.status, trace.output.split()[-1]) == ("finished", "1")
    assert stood_in(trace) and (trace.setup.device, trace.setup.as_gpu) == (None, False)


def test_a_cpu_script_is_not_taken_for_cuda_once_that_is_initialised(trace_of):
    source = "import torch\ntorch.cuda.is_initialized = lambda: True\n" + ASKS_FIRST
    trace = trace_of(source, device="cpu", measure_memory=True)
    assert trace.steps == 12 and "cuda" not in trace.environment and not trace.probe_faults
    assert "CUDA" not in trace.environment["memory_source"]
