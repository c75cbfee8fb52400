"""Starts a server's process in its own environment, and stops it with all its children."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rlcore.errors import UsageError
from rlcore.launchers.reaper import reaping
from rlcore.runtime.redaction import scrubbed

# These describe the trainer's process group and allocator, and would mislead a server.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PYTORCH_(CUDA_)?ALLOC_CONF"
)
_OF_ONE_PYTHON = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_ASK_VERSION = "import sys; from importlib.metadata import version; print(version(sys.argv[1]))"


class ServerProcess:
    """Owns one server process, its log file and a scratch folder."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self._stack = ExitStack()
        self.scratch = Path(tempfile.mkdtemp(prefix="rlcore-server-"))

    def start(self, python: str, arguments: Sequence[str], settings: Mapping[str, str], paths: Sequence[Path]) -> None:
        """Start the server in a new session, with `settings` in its environment and `paths` on its PYTHONPATH."""
        environment = environment_for(python) | dict(settings)
        inherited = filter(None, [environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join([*map(str, paths), *inherited])
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as output:
            self._begins = output.tell()  # A restarted server appends to the log.
            self._process = subprocess.Popen(
                [python, "-P", *arguments],  # Without -P, a folder named like the package could shadow it.
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._stack.enter_context(reaping([psutil.Process(self._process.pid)], self.scratch))

    @property
    def pid(self) -> int:
        """The server's process id, which is also that of its process group."""
        return self._process.pid

    def status(self) -> int | None:
        """Return its exit status, or None while it runs. It is not reaped, so its id stays reserved until `stop`."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and (ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status)

    def excerpt(self) -> str:
        """Return the log's last few distinct errors, since the very last often echoes another, and then its end."""
        text = self.log.read_bytes()[self._begins :].decode(errors="replace")
        errors = dict.fromkeys(re.findall(r"\b\w*(?:Error|Exception|error): .{1,400}", text))
        return "\n".join([*list(errors)[-8:], "[...]", *(line[:400] for line in text.splitlines()[-8:])])

    def stop(self) -> None:
        """Kill the server and wait until its memory is free. It holds no state that needs a graceful shutdown."""
        if hasattr(self, "_process") and self._process.returncode is None:
            children = []
            with suppress(psutil.Error):
                children = psutil.Process(self.pid).children(recursive=True)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._stack.close()
            self._process.wait()
            for child in children:
                with suppress(psutil.Error):
                    while child.status() != psutil.STATUS_ZOMBIE:
                        with suppress(psutil.TimeoutExpired):
                            child.wait(0.05)
            with suppress(OSError):  # A server prints its settings, which may contain secrets.
                self.log.write_text(scrubbed(self.log.read_text(errors="replace")))
        with suppress(OSError):
            self.scratch.rmdir()


def environment_for(python: str) -> dict[str, str]:
    """Return this process's environment, without the variables that would mislead a server under that Python."""
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    if python != sys.executable:
        environment = {name: value for name, value in environment.items() if name not in _OF_ONE_PYTHON}
    # Engines compile kernels with the tools of their own environment.
    return environment | {"PATH": f"{Path(python).parent}{os.pathsep}{environment.get('PATH', '')}"}


def installed_version(python: str, package: str) -> str:
    """Return the version of a package in another Python's environment, or raise UsageError."""
    try:
        command = [python, "-P", "-c", _ASK_VERSION, package]
        answer = subprocess.run(command, capture_output=True, text=True, env=environment_for(python), timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"rollout.python={python} does not run. Give the path of a Python: {error}") from None
    if answer.returncode or not answer.stdout.split():
        raise UsageError(f"{python} has no {package}. Install it there, or set rollout.python to a Python that has.")
    return answer.stdout.split()[-1]
