"""Recognise a number with no graph as a weight penalty, by computing the penalties themselves."""

from collections import defaultdict

import numpy as np
import torch

from buglab.probe import tensors
from buglab.probe.parameters import ParameterRegistry

_ROUNDING = 1e-5  # relative, of a float32 sum that is taken in another order
_LEAST_STEPS = 3  # one to fix the factor, and two that it must then predict


class WeightPenalties:
    def __init__(self, parameters: ParameterRegistry) -> None:
        self._parameters = parameters
        self._step, self._norms = -1, np.empty(0)
        self._seen: dict[object, list[tuple[float, tensors.Array]]] = defaultdict(list)

    def explain(self, term: object, value: float, step: int) -> bool:
        """Whether the term has changed, and stayed a fixed multiple of one norm of the weights."""
        if step != self._step:
            self._step, self._norms = step, self._measure()
        seen = self._seen[term]
        seen.append((value, self._norms))
        if len(seen) < _LEAST_STEPS or len({norms.size for _, norms in seen}) > 1:
            return False
        values = np.array([[value] for value, _ in seen])
        with np.errstate(all="ignore"):
            factors = np.array([norms for _, norms in seen]) / values
            is_fixed = np.ptp(factors, axis=0) < _ROUNDING * np.abs(factors[0])
            return bool(is_fixed.any() and np.ptp(values) > 10 * _ROUNDING * abs(value))

    def _measure(self) -> tensors.Array:
        """Take the L1, L2 and squared norm of each parameter, of the matrices, and of all."""
        aliases = (tracked.follow() for tracked in self._parameters.live.values())
        weights = [alias for alias in aliases if alias is not None and alias.is_floating_point()]
        if not weights:
            return np.empty(0)
        norm = torch.linalg.vector_norm
        pairs = [torch.stack([norm(w, 1), norm(w)]).float().to(weights[0].device) for w in weights]
        each = torch.stack(pairs).cpu().double().numpy()
        each = np.column_stack([each, each[:, 1] ** 2])
        sums = np.array([each.sum(0), each[[w.ndim > 1 for w in weights]].sum(0)])
        return np.concatenate([each.ravel(), sums.ravel(), np.sqrt(sums[:, 2])])
