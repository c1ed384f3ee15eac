"""Lifetimes, warnings and exceptions are as they are with no probe."""

from probe.scripts import script

from buglab.trace.events import Warned


def test_objects_die_when_the_script_drops_them(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        from torch.multiprocessing.reductions import StorageWeakRef
        gc.disable()
        def train():
            model = mlp()
            optimizer = torch.optim.Adam(model.parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            loader = torch.utils.data.DataLoader(list(zip(X, Y)), batch_size=8)
            for x, y in loader:
                optimizer.zero_grad()
                output = model(x)
                loss = F.cross_entropy(output, y)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                refs = [weakref.ref(thing) for thing in (x, y, output, loss)]
                gradient = StorageWeakRef(model[0].weight.grad.untyped_storage())
                del x, y, output, loss
                optimizer.step()
                model.zero_grad()
                print([ref() is None for ref in refs], gradient.expired())
            optimizer.state_dict(), model.state_dict()
            memory = StorageWeakRef(model[0].weight.untyped_storage())
            things = model, model[0].weight, optimizer, scheduler, loader
            return memory, [weakref.ref(thing) for thing in things]
        torch.optim.SGD(mlp().parameters())  # the first one imports modules, and leaves cycles
        memory, refs = train()
        print([ref() is None for ref in refs], memory.expired())
        """)
    )
    assert "False" not in trace.output


def test_replaced_and_converted_weights_free_their_memory(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        from torch.multiprocessing.reductions import StorageWeakRef
        fit(model := mlp())
        memory = StorageWeakRef(model[0].weight.untyped_storage())
        model.double()
        print(memory.expired())
        fit(model, run=lambda x: model(x.double()))
        model[0].weight.untyped_storage().resize_(0)
        """)
    )
    assert "True" in trace.output


def test_a_class_that_the_script_drops_can_be_collected(unchanged_trace_of):
    unchanged_trace_of(
        script("""
        def train():
            model = mlp()
            class Wrapper(nn.Module):
                def forward(self, x):
                    return model(x)
            fit(model, run=Wrapper())
            wrapper = Wrapper()
            wrapper.model = model
            fit(wrapper)
            return weakref.ref(model)
        ref = train()
        gc.collect()
        print(ref() is None)
        """)
    )


def test_warnings_keep_their_places_and_their_number(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for x, y in BATCHES:
            scheduler.step()
            loss = F.mse_loss(model(x)[:, :1], y.float())
            loss = 1 + loss + F.mse_loss(model(x)[:, :1], y.float())
            loss.backward()
            spent = model.parameters()
            nn.utils.clip_grad_norm_(spent, 1.0)
            nn.utils.clip_grad_norm_(spent, 1.0)
            nn.Softmax()(x)
            optimizer.step()
        print("this one is given once in a process")
        float(loss)
        """)
    )
    messages = " ".join(warning.message for warning in trace.of(Warned))
    for expected in ("before `optimizer", "target size", "empty generator", "requires_grad=True"):
        assert expected in messages


def test_overflow_brings_no_warning_from_the_probes_arithmetic(unchanged_trace_of):
    unchanged_trace_of(
        script("""
        import numpy
        numpy.seterr(all="raise")
        warnings.simplefilter("error")
        model = nn.Linear(4, 3)
        for scale in (1e-30, 1e30, float("inf")):
            fit(model, torch.optim.SGD(model.parameters(), lr=1e8), lambda x: model(x * scale))
        print(model(torch.tensor([[3e38] * 4] * 9)).shape)
        """)
    )


def test_mistakes_raise_what_they_would_and_training_goes_on(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def step_before_backward():
            model(X).sum().backward()
            loss = model(X).sum()
            optimizer.step()
            loss.backward()
        def backward_twice():
            loss = model(X).sum()
            loss.backward()
            loss.backward()
        def failing_parameters():
            yield model[0].weight
            raise KeyError("from the script's own generator")
        for mistake in (
            step_before_backward,
            backward_twice,
            lambda: model(X.T),
            lambda: model(X).backward(),
            lambda: model(X).numpy(),
            lambda: F.cross_entropy(X, Y + 9),
            lambda: optimizer.step(lambda: 1 / 0),
            lambda: torch.optim.SGD([]),
            lambda: torch.ones(()) + "text",
            lambda: nn.utils.clip_grad_norm_(failing_parameters(), 1.0),
        ):
            try:
                mistake()
            except Exception as error:
                print("raised", repr(error)[:150])
        fit(model, optimizer)
        """)
    )
    assert trace.output.count("raised") == 10
    assert "modified by an inplace operation" in trace.output
    assert trace.steps == 13


def test_tensors_that_were_read_can_still_be_resized(unchanged_trace_of):
    unchanged_trace_of(
        script("""
        model = mlp()
        x, y = X.clone(), Y.clone()
        F.cross_entropy(model(x), y).backward()
        print(x._version, x.resize_(999, 4).shape, y.resize_(999).shape)
        print(model[0].weight._version, model[0].weight.grad.resize_(999).shape)
        """)
    )
