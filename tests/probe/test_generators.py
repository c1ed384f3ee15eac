"""`torch.Generator.manual_seed` is observed from inside a native class, which must not mind."""

from probe.scripts import script

from buglab.trace.events import GeneratorSeeded


def test_generators_and_their_method_can_be_pickled_and_copied(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        generator = torch.Generator().manual_seed(11)
        for clone in (copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))):
            show(torch.rand(3, generator=clone(generator)))
            print(clone(torch.Generator.manual_seed)(torch.Generator(), 12).initial_seed())
        print(pickle.loads(pickle.dumps(generator.manual_seed))(13).initial_seed())
        fit(mlp())
        """)
    )
    assert [event.value for event in trace.of(GeneratorSeeded)] == [11, 12, 12, 13]


def test_torchscript_compiles_code_that_seeds_a_generator(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        @torch.jit.script
        def noise():
            generator = torch.Generator()
            generator.manual_seed(5)
            return torch.empty(3).normal_(generator=generator)
        show(noise())
        print(noise().equal(torch.empty(3).normal_(generator=torch.Generator().manual_seed(5))))
        fit(mlp())
        """)
    )
    assert "True" in trace.output
