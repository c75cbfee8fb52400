"""Under torchrun, rank 0 is the controller, and the other ranks serve its calls."""

import asyncio
import atexit
import functools
import itertools
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle
import torch.distributed as dist

from rlcore.contracts import Device
from rlcore.errors import RunError, UsageError
from rlcore.launchers.deadline import limit_shutdown
from rlcore.launchers.lifelines import Lifelines
from rlcore.launchers.links import Host, Link, dial
from rlcore.launchers.worker import Worker, join_group
from rlcore.registry.targets import send_user_code_by_value
from rlcore.runtime.collectives import COLLECTIVE_TIMEOUT, LOOPBACK, address_toward
from rlcore.runtime.concurrency import block_on, gather
from rlcore.runtime.signals import WARNING_SIGNALS, ignoring

_EXIT = "exit"
_FAILED = b"\xff" * 8  # In place of a call's number, this ends a run with the error that follows it.

_lifelines = Lifelines()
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
    try:
        with _lifelines.needed():
            _run_stores.append(_store_of_run())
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
        _store()  # This starts a thread, which Python refuses to do at exit.
        atexit.register(release)


class Ranks:
    """This pool is all of torchrun's ranks. Rank 0 runs calls itself, and sends the others theirs over sockets."""

    def __init__(self, device: Device) -> None:
        self.size = world_size()
        self._device = device
        self._own = Worker(device)
        self._links: dict[int, Link] = {}
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._loss: RunError | None = None

    async def connect(self) -> None:
        """Accept an authenticated connection from every other rank, and form the process group."""
        store = _run_stores.pop()
        try:
            self._accept(store)
            # MASTER_ADDR may resolve to loopback on this machine, so take the address that the others have reached.
            address = next((link.own for link in self._links.values() if link.is_remote), LOOPBACK)
            self._own.connect(address, store)
            send_user_code_by_value(cloudpickle)
            for rank, link in self._links.items():
                with suppress(OSError):  # `_receive` reports a lost rank.
                    link.connection.send((sys.path, address))
                    link.connection.send_bytes(cloudpickle.dumps(self._device))
                _receive_in_background(link.connection, functools.partial(self._receive, rank))
            backend = self._device.collective_backend
            await gather(self.call(rank, join_group, backend, rank, self.size) for rank in range(self.size))
        except RunError as error:
            self._loss = error
            raise

    async def call(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Run a function on one rank, and raise RunError if any rank has died or cannot be reached."""
        if self._loss:
            raise self._loss
        if rank == 0:
            try:
                return await self._own.call_for_another("rank 0", function, *args)
            except RunError:
                _lifelines.raise_if_lost()  # A collective's own error would hide the cause.
                raise
        number = next(self._numbers)
        self._replies[number] = reply = asyncio.get_running_loop().create_future()
        with suppress(OSError):  # `_receive` reports a lost rank.
            self._links[rank].connection.send_bytes(number.to_bytes(8) + cloudpickle.dumps((function, args)))
        return await reply

    hold = call

    async def close(self) -> None:
        """Tell the other ranks that the run is over, and close this rank's worker."""
        loss = _lifelines.loss or self._loss
        deadline = limit_shutdown(loss) if loss else None
        for link in self._links.values():
            # Each machine's torchrun restarts only if one of its own ranks fails.
            farewell = _FAILED + str(loss).encode() if loss and link.is_remote else b""
            with suppress(OSError):
                link.connection.send_bytes(farewell)
        if (self._replies or loss) and dist.is_initialized() and dist.get_backend() != "gloo":
            # Unlike gloo, NCCL would keep waiting for a rank that has left.
            dist.distributed_c10d._abort_process_group()
        await self._own.close()
        if deadline:
            deadline.cancel()

    def _accept(self, store: dist.Store) -> None:
        with closing(Host(LOOPBACK if _is_one_machine() else "", self.size)) as host:
            store.set("controller", host.invitation)
            while len(self._links) < self.size - 1:
                if arrival := host.accept():
                    self._links[arrival[0]] = arrival[1]
                _lifelines.raise_if_lost()
                if store.check(["unreachable"]):
                    raise RunError(store.get("unreachable").decode())

    def _receive(self, rank: int, message: bytes | None) -> None:
        if message:
            reply = self._replies.pop(int.from_bytes(message[:8]))
            result, error = pickle.loads(message[8:])
            if reply.done():
                return
            if error:
                reply.set_exception(_lifelines.loss or error)
            else:
                reply.set_result(result)
        else:
            death = RunError(f"The process of rank {rank} has died. See its output above.")
            self._loss = self._loss or _lifelines.loss or death
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(self._loss)


async def follow() -> bool:
    """Serve the controller until its run is over. Return False if its program has ended instead."""
    with _lifelines.needed():
        store = _store_of_run()
        invitation = store.get("controller")
        if invitation in (b"", _EXIT.encode()):
            return not invitation
        link = _dial_controller(store, invitation)
        with link.connection:
            await _serve(link, store)
    return True


def _dial_controller(store: dist.Store, invitation: bytes) -> Link:
    rank = int(os.environ["RANK"])
    try:
        return dial(_controller_address(), invitation, rank)
    except (OSError, EOFError) as error:
        message = (
            f"Rank {rank} cannot connect to rank 0 at {_controller_address()} ({error}). "
            "The job's machines must reach each other on every TCP port. Check the firewall."
        )
        store.set("unreachable", message)
        raise RunError(message) from None


async def _serve(link: Link, store: dist.Store) -> None:
    connection = link.connection
    try:
        paths, controller = connection.recv()
        sys.path += [path for path in paths if path not in sys.path]
        worker = Worker(connection.recv())
    except (OSError, EOFError, pickle.UnpicklingError):
        raise _lifelines.loss or RunError("Rank 0 has failed before the run began. See its output.") from None
    worker.connect(address_toward(controller), store)
    messages = asyncio.Queue[bytes | None]()
    _receive_in_background(connection, messages.put_nowait)

    async def answer(message: bytes) -> None:
        try:
            function, args = pickle.loads(message[8:])
            result = await worker.call_for_another(f"rank {os.environ['RANK']}", function, *args)
            reply = cloudpickle.dumps((result, None))
        except Exception as error:
            reply = cloudpickle.dumps((None, error))
        with suppress(OSError):
            connection.send_bytes(message[:8] + reply)

    # torchrun passes a signal to every rank, and the controller needs them all to save.
    running: set[asyncio.Task[None]] = set()
    with ignoring([signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS]):
        while (message := await messages.get()) and not message.startswith(_FAILED):
            running.add(task := asyncio.create_task(answer(message)))
            task.add_done_callback(running.discard)
    await _leave(worker, _failure(link, message))


def _failure(link: Link, last_message: bytes | None) -> RunError | None:
    """Return the error that this rank must end with, or None if reporting any failure is left to rank 0."""
    if last_message:
        return RunError(last_message.removeprefix(_FAILED).decode())
    if last_message is None and link.is_remote:
        return _lifelines.loss or RunError("The process of rank 0 has died. See the output on its machine.")
    return None


async def _leave(worker: Worker, failure: RunError | None) -> None:
    if failure:
        limit_shutdown(failure)
    try:
        await asyncio.wait_for(worker.close(), 10)
    except TimeoutError:  # It is stuck in a collective with a failed rank.
        if failure:
            print(f"error: {failure}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1 if failure else 0)
    if failure:
        raise failure


def _receive_in_background(connection: Connection, deliver: Callable[[bytes | None], None]) -> None:
    """Deliver each message on the event loop, and None when the connection ends."""
    loop = asyncio.get_running_loop()

    def receive() -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            with suppress(EOFError, OSError):
                while message := connection.recv_bytes():
                    loop.call_soon_threadsafe(deliver, message)
                loop.call_soon_threadsafe(deliver, b"")
            loop.call_soon_threadsafe(deliver, None)

    threading.Thread(target=receive, daemon=True).start()


@functools.cache
def _store() -> dist.Store:
    """Return a store for this attempt at the job, since torchrun's own outlasts a restart."""
    shared = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))[0]
    store = dist.PrefixStore(f"rlcore/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    if not _is_one_machine():
        _lifelines.connect(store, _controller_address(), int(os.environ["RANK"]), world_size())
    return store


def _store_of_run() -> dist.Store:
    return dist.PrefixStore(str(next(_runs)), _store())


def _controller_address() -> str:
    return LOOPBACK if _is_one_machine() else os.environ["MASTER_ADDR"]


def _is_one_machine() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
