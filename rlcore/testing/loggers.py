"""This suite checks that a logger shows or stores the metrics that it is given."""

import asyncio
import logging
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import pytest

from rlcore.config import compose
from rlcore.contracts import LoggerCapability, Metrics, Outcome
from rlcore.testing.base import ContractSuite, requires
from rlcore.testing.runtime import tiny_run

# The whole parts of these survive any usual rounding, and float32 holds them exactly.
_LOSSES = (731.25, 419.25)


class LoggerSuite(ContractSuite):
    """Tests a logger by looking for its output in the run's folder, on the console and in Python's logging.

    For a logger that writes anywhere else, such as to a service, override `has_logged` to read the value back.
    Override `has_recorded` too if it declares `outcome`.
    """

    kind = "logger"

    @pytest.fixture(autouse=True)
    def _capture(self, capfd: pytest.CaptureFixture[str], caplog: pytest.LogCaptureFixture) -> None:
        caplog.set_level(logging.INFO)
        self._capfd = capfd
        self._caplog = caplog
        self._console = ""

    def has_logged(self, folder: Path, step: int, name: str, value: float) -> bool:
        """Return whether the closed logger of the run in `folder` has shown or stored this metric.

        By default, the value must be in its output as text, which may be rounded, or as a binary float.
        """
        output = self._output(folder)
        is_binary = any(struct.pack(form, value) in output for form in ("<f", "<d", ">f", ">d"))
        return is_binary or bool(re.search(rb"(?<![\d.])%d(?!\d)" % int(value), output))

    def has_recorded(self, folder: Path, outcome: Outcome) -> bool:
        """Return whether the closed logger has recorded the outcome. By default, the word must be in its output."""
        return outcome.encode() in self._output(folder).lower()

    def test_takes_any_metrics_and_changes_none(self, tmp_path: Path) -> None:
        """A step may hold only validation metrics, or an infinite value, and other loggers get the same dict."""
        steps = [{"val/count": 3, "val/reward/mean": 0.5}, {"loss": 1.0, "grad_norm": math.inf, "time/step": 2.0}]
        given = [dict(metrics) for metrics in steps]
        self._log_run(tmp_path, given, first_step=0)
        assert given == steps

    def test_shows_or_stores_each_step(self, tmp_path: Path) -> None:
        """Once the logger is closed, the loss of each step must be found by `has_logged`."""
        folder = self._log_run(tmp_path, [{"loss": loss, "time/step": 2.0} for loss in _LOSSES])
        for step, loss in enumerate(_LOSSES, 1):
            assert self.has_logged(folder, step, "loss", loss), (
                f"The loss of step {step} was not found. If the logger writes neither to the run's folder nor to the "
                "console, override the suite's `has_logged` to read it back."
            )

    @pytest.mark.parametrize("outcome", get_args(Outcome))
    @requires(LoggerCapability.OUTCOME)
    def test_records_the_outcome(self, tmp_path: Path, outcome: Outcome) -> None:
        """Once the logger is closed, the outcome that it was told must be found by `has_recorded`."""
        folder = self._log_run(tmp_path, [{"loss": 1.0}], outcome=outcome)
        assert self.has_recorded(folder, outcome), (
            f"The outcome {outcome!r} was not found. If the logger records it in another form, override the suite's "
            "`has_recorded` to read it back."
        )

    @requires(LoggerCapability.INLINE)
    def test_works_inside_the_runs_event_loop(self, tmp_path: Path) -> None:
        """An inline logger is called from a coroutine, and an error on an odd step would end the run."""

        async def log() -> Path:
            return self._log_run(tmp_path, [{}, {"loss": math.nan}, {"loss": _LOSSES[0]}])

        assert self.has_logged(asyncio.run(log()), 3, "loss", _LOSSES[0])

    def _log_run(
        self, parent: Path, steps: Sequence[Metrics], first_step: int = 1, outcome: Outcome | None = None
    ) -> Path:
        """Take a new logger from `start` to `close`, and return the run's folder, which holds nothing else."""
        config = compose("grpo", tiny_run(parent))
        folder = parent / "run"
        folder.mkdir()
        logger = self.fresh()
        self._capfd.readouterr()
        self._caplog.clear()
        logger.start(config, folder, max(len(steps), 2))
        for step, metrics in enumerate(steps, first_step):
            logger.log(step, metrics)
        if outcome:
            logger.set_outcome(outcome)
        logger.close()
        self._console = "\n".join([*self._capfd.readouterr(), *self._caplog.messages])
        return folder

    def _output(self, folder: Path) -> bytes:
        files = [path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()]
        return b"\n".join([self._console.encode(), *files])
