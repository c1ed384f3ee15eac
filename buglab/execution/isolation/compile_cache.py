"""Keeping compiled code where compilers and the dynamic loader, which see no overlay, find it."""

import os

_TORCH_SWITCH = "TORCHINDUCTOR_CACHE_DIR"
_TORCH_DEFAULT_PREFIX = "torchinductor_"


def choose_compile_cache(private_directory: str) -> None:
    """Call before the file functions are replaced.

    torch's default cache is shared, or every job would compile from scratch. A directory that the
    user chose may hold their own files, so it gives way to a private one.
    """
    cache = shared_compile_cache() or os.path.join(private_directory, "compiled")
    os.makedirs(cache, exist_ok=True)
    os.environ[_TORCH_SWITCH] = cache
    os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
    os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(private_directory, "extensions")


def shared_compile_cache() -> str | None:
    """Importing torch._dynamo puts the default into the environment."""
    cache = os.path.realpath(os.environ.get(_TORCH_SWITCH, "/"))
    return cache if os.path.basename(cache).startswith(_TORCH_DEFAULT_PREFIX) else None
