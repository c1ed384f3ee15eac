"""Keeping a script's process groups on this machine: file stores, loopback, and gloo for NCCL."""

import collections
import contextlib
import datetime
import functools
import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_INTERFACES = {f"{transport}_SOCKET_IFNAME": _LOOPBACK for transport in ("GLOO", "NCCL", "TP")}
_ANY_PORT = 29_400  # what a script is told where it leaves the port to the system


class ProcessGroups:
    """`on_join` is given the size of each default group, before this process waits for others.

    Only with `may_share_gpu` does gloo serve ranks that outnumber the GPUs. It lacks `send` and
    `recv` for CUDA tensors, so otherwise the job fails here, to run again on the CPU.
    """

    def __init__(
        self, folder: Path, on_join: Callable[[int], None], *, may_share_gpu: bool = False
    ) -> None:
        self._may_share_gpu = may_share_gpu
        self.has_nccl = False
        self.launch: int | None = None  # the number of the launch in which this process is a rank
        self.notes: list[str] = []
        self.has_joined = False
        self._folder, self._on_join = folder, on_join
        self._opened: collections.Counter[str] = collections.Counter()
        # A group that is freed with its DDP wrapper can block for good in gloo's destructor.
        self._kept: list[object] = []
        os.environ.update(_INTERFACES)
        if dist.is_available():
            self._replace_stores()
            self._watch_new_groups()

    def running_collective(self) -> int | None:
        """The number of a collective that NCCL has begun on the GPU, and has not finished."""
        dump = self.has_nccl and getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
        if not dump:
            return None
        record = pickle.loads(dump(includeStackTraces=False, onlyActive=True))
        running = (each for each in record.get("entries", ()) if each["state"] == "started")
        return next((int(each["record_id"]) for each in running), None)

    def abort_nccl(self) -> None:
        """Free the GPU, on which every read would wait behind a collective that cannot finish."""
        if self.running_collective() is not None:
            with contextlib.suppress(AttributeError):  # before torch 2.6
                dist.distributed_c10d._abort_process_group()

    def _store_file(self, address: object) -> str:
        """The file for a port or a path. A group that is made anew must not find the old keys."""
        name = hashlib.sha256(str(address).encode(errors="replace")).hexdigest()[:16]
        launchers = self._folder / f"store-{name}"
        if self.launch is None or launchers.exists():
            launchers.touch()
            return str(launchers)
        self._opened[name] += 1
        return f"{launchers}-{self.launch}-{self._opened[name]}"

    def _replace_stores(self) -> None:
        """torch's TCP store listens on every interface, whatever address it is given."""
        from torch._C._distributed_c10d import FileStore

        store_file = self._store_file

        class TCPStore(FileStore):
            def __init__(self, host_name: str, port: int, *args: Any, **options: Any) -> None:
                self.host, self.port, self.libuvBackend = host_name, port or _ANY_PORT, False
                super().__init__(store_file(self.port))
                for given in (*args, *options.values()):
                    if isinstance(given, datetime.timedelta):
                        self.set_timeout(given)

        for name, module in list(sys.modules.items()):
            is_torchs = name.startswith(("torch.distributed", "torch._C._distributed"))
            if is_torchs and "TCPStore" in getattr(module, "__dict__", ()):
                vars(module)["TCPStore"] = TCPStore
        # Native code cannot see Python's view of the files, and a stale file would spoil the run.
        vars(sys.modules["torch.distributed.rendezvous"])["FileStore"] = lambda path, size: (
            FileStore(store_file(path))
        )

    def _watch_new_groups(self) -> None:
        """Wrap the one private function in which every way of making a group ends."""
        make = getattr(dist.distributed_c10d, "_new_process_group_helper", None)
        if make is None:
            self.notes.append("could not observe process groups: this torch makes them otherwise")
            return
        signature = inspect.signature(make)

        @functools.wraps(make)
        def make_group(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            backend = str(given["backend"])
            size = dist.get_world_size() if dist.is_initialized() else given["group_size"]
            if not dist.is_initialized() and backend != "fake":
                self.has_joined = True
                self._on_join(size)
            # With no backend named, torch takes NCCL wherever there is a GPU.
            is_default = backend == "undefined" and torch.cuda.is_available()
            wants_nccl = "nccl" in backend or is_default
            if wants_nccl and (obstacle := _obstacle_to_nccl(size)):
                if 0 < torch.cuda.device_count() < size and not self._may_share_gpu:
                    raise RuntimeError(f"NCCL needs a GPU for each of the {size} ranks")
                self.notes[:] = [f"gloo stood in for NCCL, because {obstacle}"]
                given |= {"backend": dist.Backend("gloo"), "device_id": None}
                given |= dict.fromkeys(given.keys() & {"backend_options", "pg_options"})
            elif wants_nccl and size > 1:
                self.has_nccl = True
                os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"  # for `running_collective`
            os.environ.update(_INTERFACES)  # again: a script for a cluster names its own
            self._kept.append(made := make(**given))
            return made

        dist.distributed_c10d._new_process_group_helper = make_group


def _obstacle_to_nccl(ranks: int) -> str | None:
    gpus = torch.cuda.device_count()
    if not gpus:
        return "there is no GPU"
    if not dist.is_nccl_available():
        return "this torch has none"
    return f"NCCL needs a GPU for each of the {ranks} ranks" if gpus < ranks else None
