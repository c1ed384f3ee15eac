"""Where the loop lives, and how it accumulates."""

import pytest

from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.mutation.generate import generate
from buglab.trace.events import Clip, ScheduleStep

pytestmark = pytest.mark.slow

ACCUMULATION = {
    "inner loop": """
        for _ in range(2):
            for x, y in loader:
                criterion(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    """,
    "continue": """
        for i, (x, y) in enumerate(loader * 2, 1):
            criterion(model(x), y).backward()
            if i % 3:
                continue
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    """,
    "modulo": """
        for i, (x, y) in enumerate(loader * 2, 1):
            criterion(model(x), y).backward()
            if i % 3 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    """,
    "context manager": """
        import contextlib
        @contextlib.contextmanager
        def window():
            yield
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(2):
            with window():
                for x, y in loader:
                    criterion(model(x), y).backward()
    """,
}


@pytest.mark.parametrize("shape", ACCUMULATION)
def test_moves_keep_their_meaning_under_accumulation(subject, shape):
    script = subject(ACCUMULATION[shape])
    assert [s.grad_norm for s in script.checked("zero-grad-after-backward")[1].steps] == [0, 0]
    assert all(s.grad_norm > 0.11 for s in script.checked("clip-after-step")[1].steps)
    assert all(s.grad_norm > 0.11 for s in script.checked("clip-before-backward")[1].steps)
    assert "already clears after the update" in script.refusal("zero-grad-after-step")


def test_names_are_translated_into_and_out_of_another_module(subject, write_script):
    write_script(
        """
        from torch.nn.utils import clip_grad_norm_ as clip
        LIMIT = 0.1

        def update(net, opt, loss, sched=None):
            loss.backward()
            clip(net.parameters(), LIMIT)
            opt.step()

        def prepare(net, limit=LIMIT):
            alias = net
            clip(alias.parameters(), limit)
            return True
        """,
        "engine/steps.py",
    )
    script = subject("""
        from engine import steps
        class Trainer:
            def __init__(self):
                self.net, self.optim, self.schedule = model, optimizer, scheduler
            def fit(self):
                for _ in range(2):
                    for x, y in loader:
                        self.optim.zero_grad()
                        loss = criterion(self.net(x), y)
                        steps.update(self.net, self.optim, loss, sched=self.schedule)
                    self.schedule.step()
            def tune(self):
                for x, y in loader:
                    criterion(self.net(x), y).backward()
                    steps.prepare(self.net)
                    self.optim.step()
        Trainer().fit()
        Trainer().tune()
    """)
    helper = "engine/steps.py"
    assert "backward()\n    opt.zero_grad()\n" in script.text("zero-grad-after-backward", helper)
    assert "    opt.step()\n    sched.step()\n" in script.text("scheduler-per-batch", helper)
    assert "    opt.step()\n    clip(net" in script.text("clip-after-step@update.net", helper)
    moved_out = script.text("clip-after-step@prepare.alias")
    assert "self.optim.step()\n            clip(self.net.parameters(), 0.1)\n" in moved_out
    assert "from torch.nn.utils import clip_grad_norm_ as clip\n" in moved_out


def test_a_function_is_handed_the_scheduler_that_it_lacks(subject):
    script = subject("""
        def step(batch):
            criterion(model(batch[0]), batch[1]).backward()
            optimizer.step()
        def main(sched):
            def unused(): pass
            for _ in range(2):
                [step(batch) for batch in loader]
                sched.step()
        main(scheduler)
        step(loader[0])
    """)
    mutant, run = script.checked("scheduler-per-batch")
    assert "+def step(batch, sched=None):" in mutant.diff
    assert run.trace.outcome.completed and len(run.of(ScheduleStep)) == 6


def test_nested_functions_see_what_encloses_them(subject):
    script = subject("""
        def main(sched):
            def epoch():
                for x, y in loader:
                    criterion(model(x), y).backward()
                    optimizer.step()
            for _ in range(2):
                epoch()
                sched.step()
        main(scheduler)
    """)
    assert script.changes("scheduler-per-batch") == [
        "+            sched.step()",
        "-        sched.step()",
    ]


def test_each_optimizer_gets_a_name_that_edits_elsewhere_leave_alone(subject):
    loop = """
        import copy
        critic, average = nn.Linear(3, 1), copy.deepcopy(model)
        opt_g = torch.optim.SGD(model.parameters(), lr=0.1)
        opt_d = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x, y in loader:
            opt_d.zero_grad()
            critic(model(x).detach()).mean().backward()
            opt_d.step()
            opt_g.zero_grad()
            (-critic(model(x))).mean().backward()
            opt_g.step()
            with torch.no_grad():
                for slow, fast in zip(average.parameters(), model.parameters()):
                    slow.lerp_(fast, 0.1)
    """
    script = subject(loop)
    names = [mutant.name for mutant in script.mutants("zero-grad-missing")]
    assert names == ["zero-grad-missing@opt_d", "zero-grad-missing@opt_g"]
    assert "zero_grad()\n    opt_g.step()" in script.text("zero-grad-after-backward@opt_g")
    assert "+critic.float()" in script.changes("convert-after-optimizer@opt_d")
    assert "no forward pass" in script.refusal("no-grad-missing")
    shifted = subject("\n        print('a new first line')" + loop)
    assert [mutant.name for mutant in shifted.mutants("zero-grad-missing")] == names


def test_a_loop_over_optimizers_goes_along(subject):
    script = subject("""
        groups = [torch.optim.SGD([p], lr=0.1) for p in model.parameters()]
        for x, y in loader:
            loss = criterion(model(x), y)
            loss.backward()
            for each in groups:
                each.step()
                each.zero_grad()
    """)
    mutant, run = script.checked("zero-grad-after-forward")
    assert "+    for each in groups:\n+        each.zero_grad()\n" in mutant.diff
    assert run.steps[-1].digest == script.run.steps[-1].digest


def test_an_endless_loop_is_mutated_from_a_capped_run(subject):
    script = subject(
        """
        limit = 0.1
        while True:
            criterion(model(loader[0][0]), loader[0][1]).backward()
            if limit:
                nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
        """,
        max_steps=3,
    )
    mutant, run = script.checked("clip-after-step")
    assert "     optimizer.step()\n+    if limit:\n" in mutant.diff and len(run.of(Clip)) == 3


def test_a_set_up_alone_trains_like_the_original(subject, runner):
    script = subject("""
        import copy
        model = nn.Linear(4, 3).to("cpu")
        twin = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            criterion(model(x), twin(x).argmax(1)).backward()
            optimizer.step()
        print(model.weight.sum().item())
    """)
    mutant, run = script.checked("convert-after-optimizer")
    setup = runner.run(Job(script.target, mutant.setup))
    assert setup.output == run.trace.output == script.run.trace.output


def test_accelerate_is_mutated_where_the_script_has_a_statement(subject):
    pytest.importorskip("accelerate")
    script = subject("""
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=3, cpu=True)
        model, optimizer = accelerator.prepare(model, optimizer)
        for x, y in loader * 2:
            with accelerator.accumulate(model):
                accelerator.backward(criterion(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    """)
    moves = [script.mutants(name)[0] for name in ("zero-grad-after-backward", "clip-after-step")]
    assert "y))\n+        optimizer.zero_grad()\n" in moves[0].diff
    assert "optimizer.step()\n+        if accelerator.sync_gradients:\n" in moves[1].diff
    assert "already converts" in script.refusal("convert-after-optimizer")


def test_a_loop_inside_a_library_points_to_check_and_diff(subject, write_script):
    write_script(
        """
        def fit(model, optimizer, batches):
            for x, _ in batches:
                model(x).sum().backward()
                optimizer.step()
        """,
        "site-packages/framework.py",
    )
    script = subject("""
        import sys
        sys.path.append("site-packages")
        import framework
        framework.fit(model, optimizer, loader)
    """)
    with pytest.raises(CannotJudge, match=r"inside a library .*train.py:14.*check.*diff"):
        generate(script.reference)
