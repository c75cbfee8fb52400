"""The controller asks every worker the same question, and sums their answers up in one finding."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rlcore.cli.cluster import on_workers
from rlcore.cli.doctor import Finding
from rlcore.contracts import Device, Workers
from rlcore.errors import RunError

_ANSWER_S = 5  # A worker has this long to report that a check has run out of time.
_NETWORK = "Let the machines reach each other on every TCP port"
_REMEDIES = {
    "gloo": f"{_NETWORK}, or set GLOO_SOCKET_IFNAME to an interface on which they do.",
    "nccl": f"{_NETWORK}, or set NCCL_SOCKET_IFNAME and NCCL_IB_HCA to ones that work. NCCL_DEBUG=WARN shows more.",
}


class WorkerChecks:
    """Runs the checks on a pool of workers that have joined no process group."""

    def __init__(self, workers: Workers, device: Device, limit_s: float) -> None:
        self._workers = workers
        self._device = device
        self._limit_s = limit_s
        self._machines: dict[int, str] = {}

    async def machines(self) -> Finding:
        """Find out where each worker runs, which the other checks' messages need."""
        answers, failures = await self._ask(on_workers.machine)
        if failures:
            raise RunError(f"{self._blame(failures)} Install the same release of rlcore on every machine.")
        self._machines = answers
        return "ok", "workers", self._name(answers)

    async def versions(self) -> Finding:
        """Compare each worker's Python, torch, transformers, rlcore and plugins with the controller's."""
        own = on_workers.versions({})
        answers, failures = await self._ask(on_workers.versions)
        for rank, theirs in answers.items():
            if different := sorted(name for name in own | theirs if own.get(name) != theirs.get(name)):
                failures[rank] = ", ".join(
                    f"{name} is {theirs.get(name, 'absent')} in place of {own.get(name, 'absent')}"
                    for name in different
                )
        same = ", ".join(f"{name} {version}" for name, version in own.items())
        return self._finding("versions", failures, same, "Install the controller's versions on every machine.")

    async def collectives(self, backend: str) -> Finding:
        """Check the result of an all-reduce between all workers, and measure its bus bandwidth."""
        subject = f"{backend} all-reduce"
        size = self._workers.size
        if size == 1:
            return "skip", subject, "There is only one worker. Use torchrun, or launcher=ray launcher.workers=N."
        name = secrets.token_hex(8)
        answers, failures = await self._ask(
            on_workers.all_reduce, lambda rank: (self._device, backend, name, rank, size, self._limit_s)
        )
        if failures:
            return self._finding(subject, failures, "", _REMEDIES.get(backend, f"{_NETWORK}."))
        if None in answers.values():
            return "FAULT", subject, "A worker has failed without a message. Run the check again."
        slowest = min(answer["bandwidth"] for answer in answers.values())
        interfaces = sorted({answer["interface"] for answer in answers.values()} - {""})
        where = f", with {backend.upper()}_SOCKET_IFNAME {' and '.join(interfaces)}" if interfaces else ""
        return "ok", subject, f"{slowest / 1e9:.2f} GB/s of bus bandwidth at {answers[0]['bytes'] >> 20} MiB{where}"

    async def ipc(self) -> Finding:
        """Send a tensor from each worker to another process on its device, as colocated weight sync does."""
        _, failures = await self._ask(on_workers.ipc, lambda rank: (self._device, self._limit_s))
        remedy = (
            "Weight sync to a colocated vLLM or SGLang needs this. Give the container a writable /dev/shm, "
            "or set rollout.weight_transport=files."
        )
        subject = "CUDA IPC" if self._device.collective_backend == "nccl" else "shared memory"
        return self._finding(subject, failures, "another process reads each worker's buffer", remedy)

    async def shared_folder(self, folder: Path) -> Finding:
        """Have each worker read the controller's file in `folder`, and write one for the controller to read."""
        token = secrets.token_hex(8)
        (folder / "controller").write_text(token)
        answers, failures = await self._ask(on_workers.copy_file, lambda rank: (folder / "controller", f"rank_{rank}"))
        for rank in answers:
            copy = folder / f"rank_{rank}"
            if not (copy.is_file() and copy.read_text() == token):
                failures[rank] = "its file does not reach the controller"
        remedy = "Put trainer.output_dir on a file system that every machine mounts at the same path."
        return self._finding("output folder", failures, f"every worker reads and writes {folder.parent}", remedy)

    async def _ask(
        self, function: Callable[..., Any], arguments: Callable[[int], tuple[Any, ...]] = lambda rank: ()
    ) -> tuple[dict[int, Any], dict[int, str]]:
        """Return the answers by rank, and the causes of the ranks that have none."""
        answers: dict[int, Any] = {}
        failures: dict[int, str] = {}

        async def ask(rank: int) -> None:
            try:
                async with asyncio.timeout(self._limit_s + _ANSWER_S):
                    answers[rank] = await self._workers.call(rank, function, *arguments(rank))
            except TimeoutError:
                failures[rank] = f"no answer within {self._limit_s:g} s"
            except Exception as error:
                failures[rank] = _cause(error)

        await asyncio.gather(*map(ask, range(self._workers.size)))
        return answers, failures

    def _finding(self, subject: str, failures: Mapping[int, str], success: str, remedy: str) -> Finding:
        return ("FAULT", subject, f"{self._blame(failures)} {remedy}") if failures else ("ok", subject, success)

    def _blame(self, failures: Mapping[int, str]) -> str:
        """Name each cause once, with the workers that have it."""
        ranks = defaultdict(list)
        for rank, cause in sorted(failures.items()):
            ranks[cause.rstrip(".")].append(rank)
        return " ".join(f"On {self._name(each)}: {cause}." for cause, each in ranks.items())

    def _name(self, ranks: Iterable[int]) -> str:
        """Describe workers as in "ranks 0-7 at node1 (10.0.0.1)"."""
        machines = defaultdict(list)
        for rank in sorted(ranks):
            machines[self._machines.get(rank)].append(rank)
        return ", ".join(_ranks(each) + (f" at {machine}" if machine else "") for machine, each in machines.items())


def _ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    is_a_range = ranks[-1] - ranks[0] == len(ranks) - 1
    return f"ranks {ranks[0]}-{ranks[-1]}" if is_a_range else f"ranks {' '.join(map(str, ranks))}"


def _cause(error: Exception) -> str:
    """Return the message without the traceback and the worker's name that a launcher adds."""
    text = str(error) or repr(error)
    return text.splitlines()[-1] if "Traceback" in text else text.partition(" (On rank ")[0]
