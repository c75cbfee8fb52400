"""Under torchrun, rank 0 is the controller, and the other ranks serve its calls."""

import asyncio
import atexit
import functools
import itertools
import os
import pickle
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NoReturn

import cloudpickle
import torch.distributed as dist

from rlcore.contracts import Device
from rlcore.errors import RunError, UsageError
from rlcore.launchers.worker import Worker
from rlcore.registry.targets import send_user_code_by_value
from rlcore.runtime.collectives import COLLECTIVE_TIMEOUT, LOOPBACK, address_toward
from rlcore.runtime.concurrency import block_on
from rlcore.runtime.signals import WARNING_SIGNALS, ignoring

_EXIT = "exit"

_lead = threading.Lock()  # The run or session that the other ranks serve holds this lock.
_runs = itertools.count()  # A script may start several runs.
_run_stores: list[dist.Store] = []  # This holds the current run's store until the followers connect through it.


def world_size() -> int:
    """Return the number of ranks that torchrun has started, or 1 outside torchrun."""
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else 1


def is_follower() -> bool:
    """Return whether this process is a torchrun rank other than the first."""
    return world_size() > 1 and os.environ["RANK"] != "0"


@contextmanager
def leading() -> Iterator[None]:
    """Claim the other ranks for one run or session, and release them if that fails before it needs them."""
    if world_size() == 1:
        yield
        return
    if not _lead.acquire(blocking=False):
        raise UsageError("Under torchrun, all ranks serve one session at a time. Close the other, or use launcher=ray.")
    _run_stores.append(_store_of_run())
    try:
        yield
    finally:
        _lead.release()
        if _run_stores:
            _run_stores.pop().set("controller", "")


def follow_until_exit() -> NoReturn:
    """Serve every run and session of the first rank's program, and end this process when that program ends."""
    # The first rank may take the store with it when it exits.
    with suppress(dist.DistError), ignoring([signal.SIGINT]):
        while block_on(follow()):
            pass
    sys.exit(0)


@functools.cache
def release_followers_at_exit() -> None:
    """Have the end of this program end `follow_until_exit` on the other ranks."""

    def release() -> None:
        with suppress(dist.DistError):
            _store_of_run().set("controller", _EXIT)

    if world_size() > 1:
        atexit.register(release)


class Ranks:
    """This pool is all of torchrun's ranks. Rank 0 runs calls itself, and sends the others theirs over sockets."""

    def __init__(self, device: Device) -> None:
        self.size = world_size()
        self._device = device
        self._own = Worker(device, _host())
        self._connections: dict[int, Connection] = {}
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._loss: RunError | None = None

    async def connect(self) -> None:
        """Accept an authenticated connection from every other rank, and form the process group."""
        store = _run_stores.pop()
        key = secrets.token_hex(32).encode()
        with Listener((LOOPBACK if _is_one_machine() else "", 0), backlog=self.size, authkey=key) as listener:
            store.set("controller", f"{listener.address[1]} {key.decode()}")
            for _ in range(1, self.size):
                connection = listener.accept()
                self._connections[connection.recv()] = connection
        send_user_code_by_value(cloudpickle)
        for rank, connection in self._connections.items():
            connection.send(sys.path)
            connection.send_bytes(cloudpickle.dumps(self._device))
            _receive_in_background(connection, functools.partial(self._receive, rank))
        await self._own.join_group(store, 0, self.size, _is_one_machine())

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Run a function on one rank, and raise RunError if any rank has died."""
        if self._loss:
            raise self._loss
        if rank == 0:
            return await self._own.call_for_another("rank 0", function, *args)
        number = next(self._numbers)
        self._replies[number] = reply = asyncio.get_running_loop().create_future()
        with suppress(OSError):  # `_receive` reports a lost rank.
            self._connections[rank].send_bytes(number.to_bytes(8) + cloudpickle.dumps((function, args)))
        return await reply

    hold = call

    async def close(self) -> None:
        """Tell the other ranks that the run is over, and close this rank's worker."""
        for connection in self._connections.values():
            with suppress(OSError):
                connection.send_bytes(b"")
        if self._replies and dist.is_initialized() and dist.get_backend() != "gloo":
            # Unlike gloo, NCCL would keep waiting for a rank that has left.
            dist.distributed_c10d._abort_process_group()
        await self._own.close()

    def _receive(self, rank: int, message: bytes) -> None:
        if message:
            reply = self._replies.pop(int.from_bytes(message[:8]))
            result, error = pickle.loads(message[8:])
            if reply.done():
                return
            if error:
                reply.set_exception(error)
            else:
                reply.set_result(result)
        else:
            self._loss = self._loss or RunError(f"The process of rank {rank} has died. See its output above.")
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(self._loss)


async def follow() -> bool:
    """Serve the controller until its run is over. Return False if its program has ended instead."""
    store = _store_of_run()
    rank = int(os.environ["RANK"])
    port, _, key = store.get("controller").partition(b" ")
    if port in (b"", _EXIT.encode()):
        return not port
    with Client((LOOPBACK if _is_one_machine() else os.environ["MASTER_ADDR"], int(port)), authkey=key) as connection:
        connection.send(rank)
        sys.path += [path for path in connection.recv() if path not in sys.path]
        worker = Worker(connection.recv(), _host())
        messages = asyncio.Queue[bytes]()
        _receive_in_background(connection, messages.put_nowait)
        await worker.join_group(store, rank, world_size(), _is_one_machine())

        async def answer(message: bytes) -> None:
            try:
                function, args = pickle.loads(message[8:])
                reply = cloudpickle.dumps((await worker.call_for_another(f"rank {rank}", function, *args), None))
            except Exception as error:
                reply = cloudpickle.dumps((None, error))
            with suppress(OSError):
                connection.send_bytes(message[:8] + reply)

        # torchrun passes a signal to every rank, and the controller needs them all to save.
        running: set[asyncio.Task[None]] = set()
        with ignoring([signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS]):
            while message := await messages.get():
                running.add(task := asyncio.create_task(answer(message)))
                task.add_done_callback(running.discard)
        try:
            await asyncio.wait_for(worker.close(), 10)
        except TimeoutError:  # It is stuck in a collective with a failed rank, which the controller reports.
            sys.stdout.flush()
            os._exit(0)
    return True


def _receive_in_background(connection: Connection, deliver: Callable[[bytes], None]) -> None:
    """Deliver each message on the event loop, and an empty one when the connection ends."""
    loop = asyncio.get_running_loop()

    def receive() -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            with suppress(EOFError, OSError):
                while message := connection.recv_bytes():
                    loop.call_soon_threadsafe(deliver, message)
            loop.call_soon_threadsafe(deliver, b"")

    threading.Thread(target=receive, daemon=True).start()


@functools.cache
def _store() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))[0]


def _store_of_run() -> dist.Store:
    return dist.PrefixStore(f"rlcore/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", _store())


def _host() -> str:
    return LOOPBACK if _is_one_machine() else address_toward(os.environ["MASTER_ADDR"])


def _is_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
