"""Scores a response's Python program by its row's tests, each run in the sandbox."""

import asyncio
import json
import math
from typing import Any

from rlcore.errors import Outage, UsageError
from rlcore.rewards import answer_of
from rlcore.runtime import block_on
from rlcore_algos.tools.python import Python

_COUNTED = 10  # Only this many of a row's tests are run.
# The expected output stays outside, where the program cannot read it.
_READS = """
import io, sys
sys.stdin, sys.stderr = io.TextIOWrapper(io.BytesIO({given!r}.encode())), io.StringIO()
exec({program!r}, {{"__name__": "__main__"}})
"""
_IS_CALLED = """
import contextlib, io, json
scope = {{"__name__": "solution"}}
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    exec("from typing import *\\n" + {program!r}, scope)
    function = getattr(scope["Solution"](), {name!r}) if "Solution" in scope else scope[{name!r}]
    result = function(*json.loads({given!r}))
print(json.dumps(result))
"""


def passed_tests(response: str, answer: Any) -> float:
    """Return the fraction of the first ten tests that the answer's last block of Python passes."""
    program = answer_of(response).rpartition("```python")[2].partition("```")[0]
    tests = tests_in(answer)
    if not program.strip():
        return 0.0  # An empty program would pass the tests that expect no output.
    try:
        return asyncio.run(_share(program, tests))
    except UsageError as error:  # the sandbox worked when the run began
        raise Outage(str(error)) from error


def tests_in(answer: Any) -> dict[str, Any]:
    """Read a row's tests from its answer, which may be JSON text. Raise ValueError if they are malformed."""
    tests = json.loads(answer) if isinstance(answer, str) else answer
    if not (isinstance(tests, dict) and 0 < len(tests.get("inputs", ())) == len(tests.get("outputs", ()))):
        raise ValueError('its answer must be {"inputs": [...], "outputs": [...]}, with as many of each')
    return tests


def require_sandbox() -> None:
    """Raise UsageError unless the Python sandbox can run code on this machine."""
    block_on(Python().schemas())


async def _share(program: str, tests: dict[str, Any]) -> float:
    sandbox = Python(max_output_bytes=2**24)
    name = tests.get("fn_name")
    passed: list[bool] = []
    for given, expected in zip(tests["inputs"][:_COUNTED], tests["outputs"][:_COUNTED], strict=True):
        if name:  # arguments and results may be stored as lines of JSON
            arguments = f"[{','.join(given.strip().splitlines())}]" if isinstance(given, str) else json.dumps(given)
            output = await sandbox.code_interpreter(_IS_CALLED.format(program=program, name=name, given=arguments))
            passed.append(_parsed(output) in (expected, _parsed(expected)) or [_parsed(output)] == expected)
        else:
            output = await sandbox.code_interpreter(_READS.format(program=program, given=_text(given)))
            found = output.split()
            wanted = _text(expected).split()
            passed.append(len(found) == len(wanted) and all(map(_are_alike, found, wanted)))
    return sum(passed) / len(passed)


def _text(lines: Any) -> str:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else str(lines)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return object()  # This equals no other value.


def _are_alike(found: str, wanted: str) -> bool:
    try:
        return found == wanted or (
            "." in wanted and math.isclose(float(found), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
        )
    except ValueError:
        return False
