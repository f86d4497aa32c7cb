"""Unix sockets inside a run folder, however long its path."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_ADDRESS = 100


@contextmanager
def _address(path: Path) -> Iterator[str]:
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


@contextmanager
def _closed_on_error() -> Iterator[socket.socket]:
    sock = socket.socket(socket.AF_UNIX)
    try:
        yield sock
    except OSError:
        sock.close()
        raise


def listen(path: Path) -> socket.socket:
    """Only for the holder of the run's lock: this replaces any socket that is there."""
    path.unlink(missing_ok=True)
    with _closed_on_error() as sock, _address(path) as address:
        sock.bind(address)
        path.chmod(0o600)
        sock.listen(128)
    return sock


def connect(path: Path, timeout: float | None) -> socket.socket:
    with _closed_on_error() as sock, _address(path) as address:
        sock.settimeout(timeout)
        sock.connect(address)
    return sock
