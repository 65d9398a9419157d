"""Functions for tests to run on a gang's ranks."""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

import teamster as tm

KEPT = []
VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")


def place():
    here = tm.context()
    names = ("rank", "size", "local_rank", "hosts", "gpus", "cores", "job_id", "attempt")
    own = {"node": os.environ.get("TEAMSTER_NODE") or os.environ.get("SLURMD_NODENAME"), "pid": os.getpid()}
    return {name: getattr(here, name) for name in names} | {name: os.environ.get(name) for name in VARIABLES} | own


def keep(*values):
    KEPT.extend(values)
    return list(KEPT)


def add_up_ranks():
    """A rendezvous as torch's: rank 0 listens on the master port, and the others call it."""
    here, address = tm.context(), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if here.rank == 0:
        with socket.create_server(address, backlog=here.size) as server:
            return sum(int(server.accept()[0].recv(16)) for _ in range(here.size - 1))
    while True:
        try:
            with socket.create_connection(address) as connection:
                return connection.sendall(str(here.rank).encode())
        except ConnectionRefusedError:
            time.sleep(0.05)


def gather(folder):
    """Leave this rank's pid in `folder`, and wait until every rank of this attempt has."""
    here = tm.context()
    Path(folder).mkdir(exist_ok=True)
    draft = Path(folder, f".{here.rank}")
    draft.write_text(str(os.getpid()))
    draft.replace(Path(folder, f"{here.attempt}.{here.rank}"))
    while len(pids(folder, here.attempt)) < here.size:
        time.sleep(0.02)


def pids(folder, attempt=1):
    files = sorted(Path(folder).glob(f"{attempt}.*"), key=lambda file: int(file.suffix[1:]))
    return [int(file.read_text()) for file in files]


def hang(folder, attempts=1):
    """Never end in the first `attempts`."""
    gather(folder)
    while tm.context().attempt <= attempts:
        time.sleep(1)
    return place()


def fail(folder, how, rank=1, attempts=1):
    """One rank fails in the first `attempts`, while the others wait for it."""
    gather(folder)
    if tm.context().rank == rank and tm.context().attempt <= attempts:
        WAYS[how]()
    return hang(folder, attempts)


def boom():
    raise ValueError("boom")


def devour():
    blocks = []
    while True:
        blocks.append(bytes([1]) * 2**22)
        time.sleep(0.005)


WAYS = {
    "raise": boom,
    "sys.exit": lambda: sys.exit(3),
    "_exit": lambda: os._exit(0),
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "memory": devour,
}


def raise_when_bereft(folder):
    """Rank 1 dies, and rank 0 raises at once for want of it, as a collective would."""
    address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
    if tm.context().rank == 0:
        with socket.create_server(address) as server:
            gather(folder)
            server.accept()[0].recv(1)
        raise ConnectionError("my peer has gone")
    gather(folder)
    socket.create_connection(address).close()
    os.kill(os.getpid(), signal.SIGTERM)


def greet():
    print(f"hello from {tm.context().rank}")


def fail_after_a_hang(folder):
    if tm.context().attempt == 2:
        return fail(folder, "raise", attempts=2)
    return hang(folder)
