"""Finding where a DTensor's local shard lies, with no collective."""

import importlib
from typing import Any

import numpy as np

from buglab.probe import tensors
from buglab.trace.ranks import Shard


def shard_of(tensor: Any) -> Shard | None:
    """None for a tensor that is no DTensor."""
    if not tensors.is_distributed(tensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    ranks, place = np.array(mesh.mesh.tolist()), mesh.get_coordinate()
    everyone = tuple(sorted(ranks.ravel().tolist()))
    if place is None:  # this rank is not in the mesh
        return Shard(tuple(tensor.shape), (0,), (0,), everyone)
    # The package has had two names.
    utils = importlib.import_module("._utils", type(tensor._spec).__module__.rpartition(".")[0])
    shape, offset = utils.compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    copies = [
        slice(None) if how.is_replicate() else at for how, at in zip(placements, place, strict=True)
    ]
    holders = tuple(sorted(np.ravel(ranks[tuple(copies)]).tolist()))
    return Shard(tuple(tensor.shape), tuple(offset), tuple(shape), everyone, holders)
