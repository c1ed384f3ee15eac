"""Decides which hosts a job may send to, and finds out which local servers are the job's own."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import ipaddress
import os
import socket
import struct
from urllib.parse import urlsplit

from ..status import Status, Topic

DNS_PORT = 53
# Python marks the sockets that it checks with this flag, which has no other effect on a socket.
READ_BY_PYTHON = os.O_APPEND
# Set by a client that knows that its next request only reads, whatever the method.
only_reads = contextvars.ContextVar("only_reads", default=False)

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_ADVICE = "To allow that, add the host to `reachable` under [tool.buglab] in pyproject.toml"
_STAYED_OPEN = (
    "before training began, so it stayed open to the job; buglab could not read what was sent there"
)
_LISTENING = "0A"


class Policy:
    def __init__(self, folder: str) -> None:
        self.status = Status(folder)
        self._own: set[tuple[str, int]] = set()

    def may_change(self, host: str, port: int) -> bool:
        """Whether the host is in `reachable`, or is one of the job's own processes."""
        return self._is_reachable(host.lower(), port) or self._is_own(host, port)

    def may_change_url(self, url: str) -> bool:
        return self.may_change(*host_and_port(url))

    def may_connect(self, sender: str, host: str, port: int) -> bool:
        """Judge a connection whose contents cannot be read, and record a refusal."""
        name = host_name(host, port)
        if self.may_change(host, port) or name in self.status.values(Topic.HOST_USED):
            return True
        if self.status.has(Topic.TRAINING):
            when = "it was first made after training had begun"
        elif self.status.has(Topic.HOSTS_CLOSED):
            when = "only a variant of the script made it, such as a mutant that crashed"
        else:
            self.status.add(Topic.HOST_USED, name)
            self.status.add_once(Topic.NOTE, f"{sender} connected to {name} {_STAYED_OPEN}")
            return True
        self.refuse(
            f"a connection from {sender} to {name}, because it cannot tell whether that "
            f"changes anything there, and {when}"
        )
        return False

    def refuse(self, what: str) -> PermissionError:
        """End the job, whatever the script does with the error that this returns."""
        message = f"buglab refused {what}. {_ADVICE}"
        self.status.add(Topic.REFUSED_SEND, message)
        return PermissionError(message)

    def note_upload(self, destination: str) -> None:
        self.status.add_once(
            Topic.NOTE,
            f"uploads and other changes to {destination} were not sent; to send them, add the "
            "host to `reachable`",
        )

    def _is_reachable(self, host: str, port: int) -> bool:
        reachable, _ = self.status.first(Topic.ALLOWED)
        for entry in reachable:
            pattern, only_port = split_entry(entry)
            if only_port in (None, port) and (
                fnmatch.fnmatchcase(host, pattern)
                or (host in _LOOPBACK and pattern in _LOOPBACK)
                or resolves_to(pattern, host)
            ):
                return True
        return False

    def _is_own(self, host: str, port: int) -> bool:
        if (host, port) not in self._own and is_this_machine(host):
            owners = sockets_on(host, port)
            if owners is None:  # there is no /proc, so only Python's servers are known
                is_own = port in self.status.values(Topic.LISTENING)
            else:
                _, root = self.status.first(Topic.ALLOWED)
                is_own = bool(owners) and owners <= sockets_under(root)
            if is_own:
                self._own.add((host, port))
        return (host, port) in self._own


def left_a_host_open(notes: list[str]) -> bool:
    """Whether the job with these notes made a connection that could not be read."""
    return any(note.endswith(_STAYED_OPEN) for note in notes)


def split_entry(entry: str) -> tuple[str, int | None]:
    """Split HOST or HOST:PORT. Raises `ValueError` for anything else."""
    is_bare_address = entry.count(":") > 1 and not entry.startswith("[")
    parts = urlsplit(f"//[{entry}]" if is_bare_address else f"//{entry}")
    if not parts.hostname or set(entry) & set("/@?# "):
        raise ValueError(entry)
    return parts.hostname, parts.port


def host_and_port(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443)


def host_name(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def resolves_to(name: str, address: str) -> bool:
    """Whether a host name has this address. A native connection shows only the address."""
    try:
        return parse_address(address) in _addresses_of(name)
    except ValueError:
        return False


def is_this_machine(host: str) -> bool:
    for address in _addresses_of(host):
        if address.is_loopback or address.is_unspecified:
            return True
        # Connecting a datagram socket sends nothing. It only picks the address to send from.
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))
            if parse_address(probe.getsockname()[0]) == address:
                return True
    return False


def sockets_on(host: str, port: int) -> set[str] | None:
    """The sockets that listen at this local address, or None if the system does not list them."""
    if not os.path.exists("/proc/net/tcp"):
        return None
    addresses, found = _addresses_of(host), set()
    is_any = any(address.is_unspecified for address in addresses)
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        for row in _read(table).splitlines()[1:]:
            _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
            digits, its_port = local.split(":")
            if state == _LISTENING and int(its_port, 16) == port:
                words = struct.unpack(f">{len(digits) // 8}I", bytes.fromhex(digits))
                bound = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                if is_any or bound.is_unspecified or parse_address(str(bound)) in addresses:
                    found.add(f"socket:[{inode}]")
    return found


def sockets_under(root: int) -> set[str]:
    """What a process and its descendants have open, named as by `sockets_on`."""
    children: dict[str, list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if fields := _read(f"/proc/{pid}/stat").rpartition(")")[2].split():
            children.setdefault(fields[1], []).append(pid)
    family, found = [str(root)], set()
    for pid in family:
        family += children.get(pid, [])
        with contextlib.suppress(OSError):  # it has just ended
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return found


def _addresses_of(host: str) -> set[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        found = [] if "*" in host else socket.getaddrinfo(host, None)
    except (OSError, ValueError):
        return set()
    return {parse_address(str(entry[4][0])) for entry in found}


def _read(path: str) -> str:
    try:
        with open(path, encoding="latin-1") as file:
            return file.read()
    except OSError:
        return ""
