"""Runs reward functions in worker processes, where signal timers work and a call that hangs can be killed."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import cloudpickle

from rlcore.episodes import Score
from rlcore.errors import RunError
from rlcore.rewards.failures import failed_scores
from rlcore.rewards.forms import RewardFunction, load_function
from rlcore.rewards.snapshot import import_from_snapshot
from rlcore.runtime.signals import WARNING_SIGNALS
from rlcore.runtime.time_limits import run_with_limit


class WorkerPool:
    """Starts a process only when all the others are busy, up to `size`.

    Every worker imports the user's files from `sources`, so one that starts late runs the same code as the others.
    """

    def __init__(self, specs: list[Any], sources: dict[Path, bytes], size: int) -> None:
        self._setup = (list(sys.path), sources, cloudpickle.dumps(specs))
        self._room = asyncio.Semaphore(size)
        self._idle: list[_Worker] = []

    async def call(self, index: int, arguments: dict[str, Any], count: int, timeout_s: float | None) -> list[Score]:
        """Run function number `index` on `count` episodes. A worker that runs out of time or is cancelled is killed."""
        async with self._room:
            worker = self._idle.pop() if self._idle else await _Worker.start(self._setup)
            try:
                scores = await run_with_limit(worker.ask((index, arguments, count)), timeout_s, may_block=False)
            except (asyncio.IncompleteReadError, ConnectionError):
                return [Score(None, error=f"The reward's worker process died with status {worker.kill()}.")] * count
            except BaseException:
                worker.kill()
                raise
            self._idle.append(worker)
            return scores

    def close(self) -> None:
        """Kill the idle workers. A busy one is killed when its call is cancelled."""
        while self._idle:
            self._idle.pop().kill()


class _Worker:
    def __init__(self, process: subprocess.Popen[bytes], streams: tuple[Any, Any]) -> None:
        self._process = process
        self._reader, self._writer = streams

    @classmethod
    async def start(cls, setup: Any) -> "_Worker":
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Only the controller gets Ctrl-C, and a kill also ends the function's children.
            )
        worker = cls(process, streams)
        try:
            await worker.ask(setup)
        except (asyncio.IncompleteReadError, ConnectionError):
            worker.kill()
            raise RunError(
                "A reward worker did not start, and its error is above. Set reward.workers=0 to score in this process."
            ) from None
        except BaseException:
            worker.kill()
            raise
        return worker

    async def ask(self, message: Any) -> Any:
        self._writer.write(pickle.dumps(message))
        size = int.from_bytes(await self._reader.readexactly(8))
        return pickle.loads(await self._reader.readexactly(size))

    def kill(self) -> int:
        self._writer.close()
        os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


def _serve(descriptor: int, parent: int) -> None:
    for number in (signal.SIGTERM, *WARNING_SIGNALS):  # a scheduler signals every process, and the step must finish
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as incoming:
        connection.setblocking(True)
        sys.path[:], sources, specs = pickle.load(incoming)
        import_from_snapshot(sources)
        functions = [None if spec is None else RewardFunction(load_function(spec)) for spec in pickle.loads(specs)]
        reply: list[Score] = []
        while True:
            data = pickle.dumps(reply)
            connection.sendall(len(data).to_bytes(8) + data)
            if not incoming.peek(1):
                return
            index, arguments, count = pickle.load(incoming)
            try:
                reply = functions[index](arguments, count)
            except Exception as error:
                reply = failed_scores(error, count)


def _follow(parent: int) -> None:
    """End this process when its parent ends, even in the middle of a call."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]))
