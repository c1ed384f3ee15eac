"""A fixed number of values from which distances between weights can be estimated.

Each tensor gives a signed, weighted sample of its values, and the samples add up. Positions and
signs depend on the tensor's size alone, so renaming or reordering parameters changes nothing.
"""

import functools
import hashlib
import math

import numpy as np

from buglab.probe.raw import Array

LENGTH = 64


@functools.cache
def plan(size: int) -> tuple[Array, Array]:
    """The positions to sample in a flat tensor, and the factor for each."""
    noise = np.frombuffer(hashlib.shake_128(str(size).encode()).digest(8 * LENGTH), "<u4")
    # One position from each of LENGTH equal stretches.
    positions = (np.arange(LENGTH) + noise[:LENGTH] / 2**32) * size // LENGTH
    signs = np.where(noise[LENGTH:] & 1, 1.0, -1.0)
    return positions.astype(np.intp), signs * math.sqrt(size / LENGTH)
