"""The tool that runs the model's Python code in a sandbox on this machine."""

import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from rlcore import UsageError
from rlcore.config import Count, Positive
from rlcore_algos.calling import call
from rlcore_algos.tools.confinement import REMEDY, bubblewrap, system_call_filter
from rlcore_algos.tools.functions import FunctionTool

# Sets its limits, which it cannot raise again, and shows the value of a last expression as a notebook does.
_RUNNER = """
import ast, resource, sys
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
    timeout_s: Positive = 10.0  # for each call
    memory_mb: Count = 1024  # of address space
    disk_mb: Count = 64  # of /tmp
    max_output_bytes: Count = 65536  # at which the code is stopped
    max_concurrency: Count | None = None  # unset is one for each core
    unconfined: bool = False  # gives the code your files and your network

    def __post_init__(self) -> None:
        super().__init__(self.code_interpreter)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.max_concurrency = self.max_concurrency or cores

    async def schemas(self) -> list[dict[str, Any]]:
        if (output := await self._run("6 * 7", 60)).strip() != "42":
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
        command = [sys.executable, "-suB", "-c", _RUNNER, *map(str, limits)]
        with ExitStack() as stack:
            rules = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            rules.write(b"" if self.unconfined else system_call_filter())
            rules.seek(0)
            if self.unconfined:
                folder = home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            else:
                folder, home, command = "/", "/tmp", [*bubblewrap(limits[1], rules.fileno()), *command]
            # Not asyncio's: cancelled while it starts, that one kills bubblewrap alone and waits for its child.
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_ENVIRONMENT | {"HOME": home},
                pass_fds=[rules.fileno()],
                start_new_session=True,
            )
            try:
                return await call(self._output, process, code, seconds)
            finally:
                _kill(process)

    def _output(self, process: subprocess.Popen[bytes], code: str, seconds: float) -> str:
        assert process.stdin and process.stdout
        output, note, deadline = b"", "", time.monotonic() + seconds
        with process, selectors.PollSelector() as selector:
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(code.encode(errors="replace"))
                selector.register(process.stdout, selectors.EVENT_READ)
                while len(output) <= self.max_output_bytes and selector.select(deadline - time.monotonic()):
                    if not (chunk := os.read(process.stdout.fileno(), 2**16)):
                        break
                    output += chunk
                if len(output) > self.max_output_bytes:
                    note = f"\nStopped: the code printed more than {self.max_output_bytes} bytes."
                elif (status := process.wait(max(deadline - time.monotonic(), 0))) not in (0, 1):
                    note = f"\nThe code ended with status {status}."
            except subprocess.TimeoutExpired:
                note = f"\nStopped: the code ran for more than {seconds:g} seconds."
            finally:
                _kill(process)
        return output[: self.max_output_bytes].decode(errors="replace").removesuffix("\n") + note


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
