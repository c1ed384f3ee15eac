"""The Python half of the stand-in device. `import torch` calls `register`: see `build`."""

import contextlib
import ctypes
import types
from pathlib import Path

import torch
from torch.nn import functional

NAME = "standin"
_kernels = torch.library.Library("aten", "IMPL")


def register():
    library = ctypes.CDLL(str(Path(__file__).with_name("device.so")))
    library.stand_in_waits.restype = library.stand_in_bytes_to_host.restype = ctypes.c_long
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        waits=library.stand_in_waits,
        bytes_to_host=library.stand_in_bytes_to_host,
        limit=library.stand_in_limit,  # from now on it has no `take` and no float64, like MPS
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda device: contextlib.nullcontext(),
        get_device_name=lambda device=None: "stand-in device",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Its kernels draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module(NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _autocast("linear", lambda: torch.get_autocast_dtype(NAME))
    _autocast("cross_entropy_loss", lambda: torch.float32)
    # torch expects these of any accelerator, and has no CPU kernel for them.
    _kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


def _autocast(name, dtype):
    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype()) if is_float and value.dtype != torch.float64 else value

    def kernel(*args):
        with torch.autocast(NAME, enabled=False):
            return getattr(torch.ops.aten, name)(*map(cast, args))

    _kernels.impl(name, kernel, "AutocastPrivateUse1")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _gru_cell(given, kept, hidden, given_bias=None, kept_bias=None):
    given, kept = _biased(given, given_bias).chunk(3, 1), _biased(kept, kept_bias).chunk(3, 1)
    reset, update = (functional.sigmoid(given[gate] + kept[gate]) for gate in (0, 1))
    new = (given[2] + reset * kept[2]).tanh()
    return new + update * (hidden - new), hidden.new_empty(0)


def _lstm_cell(given, kept, cell, given_bias=None, kept_bias=None):
    enter, forget, new, leave = (_biased(given, given_bias) + _biased(kept, kept_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)
