import pytest
import torch

from buglab.probe import tensors
from buglab.probe.fingerprints import BatchSummaries
from buglab.probe.snapshots import snapshot


def digest(tensor):
    return BatchSummaries(on_device=True).digest(tensor).now()


def test_the_device_digest_that_baselines_store_never_changes():
    assert digest(torch.arange(5000, dtype=torch.int32)) == 2190140758648917595


@pytest.mark.parametrize("size", [2, 2048, 5000, 2048**2 + 3])
def test_the_device_digest_sees_a_sign_a_swap_and_a_length(size):
    values = torch.rand(size, generator=torch.Generator().manual_seed(size))
    signed, swapped = values.clone(), values.clone()
    signed[[0, -1]] *= -1
    swapped[[0, -1]] = values[[-1, 0]]
    longer = torch.cat([values, torch.zeros(1)])
    assert len(set(map(digest, (values, values.clone(), signed, swapped, longer)))) == 4


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64]
)
def test_both_kinds_of_summary_have_the_same_sums(dtype):
    values = torch.arange(24).view(4, 6).to(dtype)
    group = [values.t(), values[1, 1], values[:0], values[:1, 2]]
    on_device = BatchSummaries(on_device=True).summary(group).now()
    assert on_device[1:] == tensors.summarize(group)[1:]
    assert digest(values.t()) == digest(values.t().contiguous())


def test_the_sketch_samples_the_same_values_whatever_the_layout():
    weight = torch.arange(2 * 3 * 5 * 7.0).view(2, 3, 5, 7)
    padded = torch.nn.functional.pad(weight, (1, 1))[..., 1:-1]
    layouts = [weight, weight.contiguous(memory_format=torch.channels_last), padded]
    first, *others = snapshot(layouts).now().tolist()
    assert others == [first, first]
