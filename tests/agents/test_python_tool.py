"""The sandbox's guards, each against a file, a server or a variable that the test has set up."""

import asyncio
import re
import socket
import sys
from pathlib import Path

import psutil
import pytest
from runs import wait_until

from rlcore import UsageError, testing
from rlcore.errors import Outage
from rlcore_algos.tools.python import Python


def output(code, **options):
    return asyncio.run(Python(**options).execute({}, "code_interpreter", {"code": code})).text


class TestPython(testing.ToolSuite):
    component, arguments, expected = Python(), {"code": "print(2**20)"}, "1048576"


def test_shows_prints_a_last_value_and_errors():
    assert output("import numpy\nprint('é')\nint(numpy.arange(4).sum())") == "é\n6"
    assert re.search(r"line 2.*x / 0.*ZeroDivisionError", output("x = 1\nx / 0"), re.S)
    assert "SyntaxError" in output("def")
    assert output(f"len('{'a' * 300_000}')") == "300000"


def test_reaches_no_file_variable_or_server_unless_unconfined(tmp_path, monkeypatch):
    (file := tmp_path / "private").write_text("plum")
    monkeypatch.setenv("PRIVATE", "plum")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            f"open({str(file)!r}).read()": "FileNotFoundError",
            f"open({__file__!r}).read(3)": "FileNotFoundError",
            f"import socket; socket.create_connection({server.getsockname()})": "PermissionError",
        }
        for code, error in attempts.items():
            assert error in output(code) and "Error" not in output(code, unconfined=True)
    assert "plum" not in output("import os; dict(os.environ)")


def test_writes_only_to_a_small_folder_of_its_own():
    folders = ["/", "/dev", "/dev/shm", str(Path(sys.prefix, "lib"))]
    assert output(f"import os; [os.access(each, os.W_OK) for each in {folders}]") == str([False] * 4)
    assert "No space left" in output("for i in range(9): print('a' * 2**19, file=open(str(i), 'w'))", disk_mb=2)
    assert output("open('kept', 'w').write('a')") == "1" and output("import os; 'kept' in os.listdir()") == "False"


@pytest.mark.parametrize(
    "make", ["open(str(i), 'w')", "os.mkdir(str(i))", "os.symlink('a', str(i))", "os.link('a', str(i))"]
)
def test_limits_the_number_of_files(make):
    def code(count, then):
        return f"import os, time\nopen('a', 'w')\nfor i in range({count}): {make}\n{then}"

    assert output(code(49, "print('done')"), max_files=50) == "done"
    stopped = output(code(50, "os.close(1); os.close(2); time.sleep(600)"), max_files=50)
    assert stopped == "\nStopped: the code made more than 50 files."


def test_limits_time_memory_processes_and_output():
    before = set(psutil.Process().children(recursive=True))
    assert output("import time; time.sleep(600)", timeout_s=0.5) == "\nStopped: the code ran for more than 0.5 seconds."
    assert "MemoryError" in output("bytearray(300 * 2**20)", memory_mb=256)
    assert "not allowed to raise" in output("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))")
    assert all("PermissionError" in output(f"import os; os.{name}()") for name in ("fork", "setsid"))
    assert "can't start new thread" in output("import threading; threading.Thread(target=int).start()")
    assert output("while True: print(end='ab')", max_output_bytes=5).startswith("ababa\nStopped: the code printed")
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_cancelled_call_leaves_no_process():
    async def cancel():
        before = set(psutil.Process().children(recursive=True))
        task = asyncio.ensure_future(Python(timeout_s=600).code_interpreter("import time; time.sleep(600)"))
        while len(started := set(psutil.Process().children(recursive=True)) - before) < 2:
            assert not task.done(), task.result()
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return started

    for process in asyncio.run(cancel()):
        wait_until(lambda: not process.is_running() or process.status() == "zombie", 20)  # noqa: B023


def test_refuses_to_run_unconfined_unless_told_to(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"needs bubblewrap.*unconfined=true"):
        asyncio.run(Python().schemas())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permissions to create a namespace; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UsageError, match=r"No permissions.*unconfined=true"):
        asyncio.run(Python().schemas())
    with pytest.raises(Outage, match="did not start: No permissions"):
        output("1")
    assert asyncio.run(Python(unconfined=True).schemas())
