"""Starts the workers, and runs the checks in order."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rlcore.cli.cluster.checks import WorkerChecks
from rlcore.cli.cluster.on_workers import Unjoined
from rlcore.cli.cluster.training import describe_training, train
from rlcore.cli.doctor import Finding, Findings
from rlcore.config import Config, compose
from rlcore.config.roles import ROLES
from rlcore.errors import RunError, UsageError
from rlcore.launchers import torchrun
from rlcore.launchers.deadline import exit_after
from rlcore.runtime.concurrency import block_on

_LONGER = 5  # The tiny run gets this many time limits, since it may start a server and compile.


def check_cluster(overrides: Sequence[str], limit_s: float) -> None:
    """Print a line for each check of the workers that a run with these keys would get. Raise RunError if any fails."""
    if torchrun.is_follower():
        torchrun.follow_until_exit()
    torchrun.release_followers_at_exit()
    config = compose("grpo", ["model.path=unused", *overrides])
    findings = Findings()
    with _scratch_folder(config) as folder:
        with torchrun.leading():
            workers = block_on(_check_workers(config, folder, limit_s, findings))
        subject = describe_training(config)
        if not workers:
            findings.add(("skip", subject, "It needs the workers, their collectives and the output folder."))
        else:
            remedy = "trainer.stall_timeout_s shows where a run hangs. If it is only slow, raise --time-limit."
            with _time_limit(_LONGER * limit_s, subject, remedy, findings.add):
                findings.add(train(config, overrides, folder, workers))
    findings.raise_if_faulty()


async def _check_workers(config: Config, folder: Path, limit_s: float, findings: Findings) -> int:
    """Return the number of workers, or 0 if they cannot train."""
    launcher = config.components.launcher
    device = config.components.device
    unjoined: Any = Unjoined(device)
    wait_s = getattr(launcher, "wait_s", 0)
    try:
        remedy = "Check that every machine has started the same command, and that no firewall stands between them."
        with _time_limit(wait_s + limit_s, "workers", remedy, findings.add):
            pools = await launcher.start(unjoined, {"policy": _workers_of_all_roles(config)})
            checks = WorkerChecks(pools["policy"], device, limit_s)
            findings.add(await checks.machines())
        findings.add(await checks.versions())
        backends = dict.fromkeys(["gloo", device.collective_backend])
        needed = [findings.add(await checks.collectives(backend)) for backend in backends]
        if getattr(config.components.rollout, "weight_transport", "auto") in ("auto", "ipc"):
            findings.add(await checks.ipc())
        needed.append(findings.add(await checks.shared_folder(folder)))  # last, since a dead mount blocks a worker
        return 0 if "FAULT" in needed else pools["policy"].size
    except RunError as error:
        findings.add(("FAULT", "workers", str(error)))
        return 0
    finally:
        with _time_limit(limit_s, "closing the workers", "One is stuck in a check above.", findings.add):
            await launcher.close()


def _workers_of_all_roles(config: Config) -> int | None:
    """Return how many workers the run would have in all, or None if the launcher has no say in that."""
    policy = getattr(config.components.launcher, "workers", None)
    roles = [getattr(config, role) for role in ("rollout", *ROLES)]
    return policy and policy + sum(role.workers or policy for role in roles if not role.colocate)


@contextmanager
def _scratch_folder(config: Config) -> Iterator[Path]:
    """Yield a new folder inside trainer.output_dir, and afterwards remove all that was made for it."""
    output = Path(config.trainer.output_dir or "runs").expanduser().resolve()
    with ExitStack() as stack:
        for missing in reversed([each for each in (output, *output.parents) if not each.exists()]):
            stack.callback(_remove_if_empty, missing)
        try:
            output.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=output))
        except OSError as error:
            raise UsageError(f"trainer.output_dir: {output} cannot be written to ({error}). Choose another.") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.chmod(output.stat().st_mode)  # Ray's workers may run as another user.
        yield folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _time_limit(seconds: float, subject: str, remedy: str, report: Callable[[Finding], object]) -> Iterator[None]:
    """Report a fault and end the process if the block takes too long. No other check could follow such a block."""
    timer = exit_after(seconds, lambda: report(("FAULT", subject, f"It has not ended within {seconds:g} s. {remedy}")))
    try:
        yield
    finally:
        timer.cancel()
