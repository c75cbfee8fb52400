"""Defines the tool that runs the model's Python code in a sandbox on this machine."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from rlcore import UsageError
from rlcore.config import Count, Positive
from rlcore.errors import Outage
from rlcore_algos.calling import call
from rlcore_algos.tools.confinement import REMEDY, bubblewrap, system_call_filter
from rlcore_algos.tools.functions import FunctionTool

_START_S = 60
_POLL_S = 0.01  # The code's files are counted this often.

# The runner sends us its folder, which also shows that it has started. It then sets limits that it cannot raise again,
# runs the code, and prints the value of a last expression as a notebook does.
_RUNNER = """
import _socket, ast, os, resource, sys
channel, folder = _socket.socket(fileno=int(sys.argv.pop())), os.open(".", os.O_RDONLY)
channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, folder.to_bytes(4, sys.byteorder))])
channel.close()
os.close(folder)
for name, limit in zip(("AS", "FSIZE", "CPU", "NOFILE", "CORE"), map(int, sys.argv[1:])):
    hard = resource.getrlimit(kind := getattr(resource, "RLIMIT_" + name))[1]
    resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)
code, scope, sys.argv = sys.stdin.read(), {"__name__": "__main__"}, ["code"]
try:
    body = ast.parse(code, "code").body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), "code", "exec"), scope)
    exec(compile(ast.Interactive(last), "code", "single"), scope)
except Exception as error:
    import linecache, traceback
    linecache.cache["code"] = (len(code), None, (code + "\\n").splitlines(True), "code")
    frames = None if isinstance(error, SyntaxError) else error.__traceback__.tb_next
    traceback.print_exception(type(error), error, frames)
    sys.exit(1)
"""
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",  # without /proc, an interpreter cannot find libraries beside itself
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
} | {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


@dataclass
class Python(FunctionTool):
    """Runs the model's Python code in a bubblewrap sandbox, without your files or the network."""

    timeout_s: Positive = 10.0  # The code is stopped after this many seconds.
    memory_mb: Count = 1024  # The code may use this many megabytes of address space.
    disk_mb: Count = 64  # The code may write this many megabytes to /tmp.
    max_output_bytes: Count = 65536  # The code is stopped once it has printed more than this.
    max_concurrency: Count | None = None  # At most this many calls run at once. The default is one per core.
    unconfined: bool = False  # Run without the sandbox, which gives the code your files and your network.
    max_files: Count = 10_000  # The code may create this many files, folders and links, each about 1 KB of memory.

    def __post_init__(self) -> None:
        super().__init__(self.code_interpreter)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.max_concurrency = self.max_concurrency or cores

    async def schemas(self) -> list[dict[str, Any]]:
        """Return the tool's schema, after a trial run has shown that the sandbox works here."""
        try:
            output = await self._run("6 * 7", _START_S)
        except Outage as error:
            output = str(error)
        if output.strip() != "42":
            advice = "" if self.unconfined else f" bubblewrap must be 0.8 or later, with user namespaces. {REMEDY}"
            raise UsageError(f"The tool python cannot run code here: {output.strip()!r}.{advice}")
        return await super().schemas()

    async def code_interpreter(self, code: str) -> str:
        """Runs Python code, and returns what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program.
        """
        return await self._run(code, self.timeout_s)

    async def _run(self, code: str, seconds: float) -> str:
        limits = (self.memory_mb * 2**20, self.disk_mb * 2**20, int(seconds) + 2, 64, 0)
        with ExitStack() as stack:
            ours, theirs = socket.socketpair()
            stack.enter_context(theirs)
            stack.enter_context(ours)
            command = [sys.executable, "-suB", "-c", _RUNNER, *map(str, limits), str(theirs.fileno())]
            rules = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            rules.write(b"" if self.unconfined else system_call_filter())
            rules.seek(0)
            if self.unconfined:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                home = folder
            else:
                folder = "/"
                home = "/tmp"
                command = [*bubblewrap(limits[1], rules.fileno()), *command]
            # If asyncio's subprocess is cancelled while it starts, it kills only bubblewrap and waits for its child.
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=folder,
                    env=_ENVIRONMENT | {"HOME": home},
                    pass_fds=[rules.fileno(), theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                raise Outage(f"The sandbox did not start: {error}") from error
            theirs.close()
            try:
                # The thread gets a copy, because it outlives this block when the call is cancelled.
                return await call(self._output, process, ours.dup(), code, seconds)
            finally:
                _kill(process)

    def _output(self, process: subprocess.Popen[bytes], channel: socket.socket, code: str, seconds: float) -> str:
        assert process.stdin
        with process, channel, ExitStack() as stack:
            stack.callback(_kill, process)
            folder = _wait_for_start(process, channel)
            stack.callback(os.close, folder)
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(code.encode(errors="replace"))
            output, note = self._watch(process, folder, seconds)
        return output[: self.max_output_bytes].decode(errors="replace").removesuffix("\n") + note

    def _watch(self, process: subprocess.Popen[bytes], folder: int, seconds: float) -> tuple[bytes, str]:
        """Read the output until the code ends or passes a limit. Return it with a note on how the code ended."""
        assert process.stdout
        output = b""
        deadline = time.monotonic() + seconds
        with selectors.PollSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while True:
                status = None
                if not selector.get_map():  # code that closes its output may still be running
                    with suppress(subprocess.TimeoutExpired):
                        status = process.wait(_POLL_S)
                elif selector.select(_POLL_S):
                    chunk = os.read(process.stdout.fileno(), 2**16)
                    output += chunk
                    if not chunk:
                        selector.unregister(process.stdout)
                if len(output) > self.max_output_bytes:
                    return output, f"\nStopped: the code printed more than {self.max_output_bytes} bytes."
                if not self.unconfined and _count_files(folder) > self.max_files:
                    return output, f"\nStopped: the code made more than {self.max_files} files."
                if status is not None:
                    return output, "" if status in (0, 1) else f"\nThe code ended with status {status}."
                if time.monotonic() > deadline:
                    return output, f"\nStopped: the code ran for more than {seconds:g} seconds."


def _wait_for_start(process: subprocess.Popen[bytes], channel: socket.socket) -> int:
    """Return a descriptor of the code's folder. None of the model's code has run yet, so a failure is an Outage."""
    assert process.stdout
    channel.settimeout(_START_S)
    with suppress(TimeoutError):
        if descriptors := socket.recv_fds(channel, 1, 1)[1]:
            return descriptors[0]
    _kill(process)
    raise Outage(f"The sandbox did not start: {process.stdout.read().decode(errors='replace').strip()}")


def _count_files(folder: int) -> int:
    """Count a tmpfs's files. Empty ones take none of its size, and bubblewrap cannot limit their number."""
    usage = os.fstatvfs(folder)
    return usage.f_files - usage.f_ffree - 1  # less the folder itself


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
