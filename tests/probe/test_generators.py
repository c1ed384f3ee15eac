"""Generators work as usual under the probe, and unseeded ones stay distinct under its seeding."""

from probe.scripts import script

from buglab.trace.events import GeneratorSeeded, Printed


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


def test_forked_workers_get_their_own_fresh_seeds_and_the_run_repeats(trace_of):
    source = """
        import numpy as np, torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                np.random.seed()
                return np.random.default_rng().random(), np.random.rand()

        loader = torch.utils.data.DataLoader(
            Noise(), batch_size=None, num_workers=2, multiprocessing_context="fork"
        )
        for epoch in range(2):
            print(np.random.default_rng().random(), *(x for row in loader for x in row))
        """
    first, again, other = (
        [number for line in trace_of(source, seed=seed).of(Printed) for number in line.text.split()]
        for seed in (0, 0, 1)
    )
    assert first == again
    assert len({*first, *other}) == 2 * 18
