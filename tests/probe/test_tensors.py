"""Digests and summaries are of the values, however the tensor lies in memory."""

from collections import deque

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest

from buglab.probe import tensors


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint8", "bool"])
def test_any_layout_has_the_digest_and_sums_of_its_values(dtype):
    values = np.arange(24).reshape(4, 6).astype(dtype)
    tensor = torch.tensor(values, requires_grad=dtype.startswith("float"))
    for pick in (lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[:, 2], lambda x: x[:0]):
        flat = np.ascontiguousarray(pick(values)).reshape(-1)
        sums = flat.astype(float).sum(), (flat.astype(float) ** 2).sum()
        assert tensors.summarize([pick(tensor)]) == (xxh3_64_intdigest(flat.data), flat.size, *sums)


def test_a_view_shares_its_tensors_memory_and_keeps_it_alive():
    tensor = torch.zeros(2**20)
    view, memory = (
        tensors.view_of(tensor),
        torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()),
    )
    tensor += 1
    del tensor
    assert not memory.expired() and view.sum() == 2**20
    del view
    assert memory.expired()


def test_a_batch_is_opened_as_far_as_stored_baselines_opened_it():
    class Batch(dict):
        pass

    first, second, skipped = torch.zeros(3)
    arguments = Batch(rows=[first], nested=[[skipped]]), deque([skipped]), second
    assert list(map(id, tensors.tensors_in(arguments))) == [id(first), id(second)]
