"""Seeing an operator in torch's dispatcher, where calls from native code pass too."""

from collections.abc import Callable
from typing import Any

import torch

# Every call passes this key, just above the device's kernel, and few operators use it.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)


def observe_operator(
    library: torch.library.Library, operator: Any, observer: Callable[..., None]
) -> None:
    """Give `observer` the arguments after each call, for as long as the library lives."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = operator.redispatch(keys & _BELOW, *args, **kwargs)
        observer(*args, **kwargs)
        return result

    library.impl(operator, kernel, _KEY.name, with_keyset=True)
