"""The contracts of devices and launchers, and of the components that only a whole run can exercise."""

import asyncio
import math
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from safetensors.torch import load_file

import rlcore
from rlcore.builtin.devices import Cpu
from rlcore.config import compose
from rlcore.contracts import gives_episodes
from rlcore.testing.base import Suite
from rlcore.testing.models import tiny_model
from rlcore.testing.oracle import assert_tensors_agree
from rlcore.weights.storage import Folder


def odd_ids(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def tiny_run(folder: Path) -> dict[str, Any]:
    """Settings for two steps of the grpo recipe, with the default engine and rollout."""
    return {
        "model.path": str(tiny_model(folder / "base")),
        "data.train_files": [{"question": f"What is {number} + 1?", "answer": number + 1} for number in range(10)],
        "data.train_batch_size": 3,
        "reward.function": odd_ids,
        "rollout.n": 4,
        "rollout.max_new_tokens": 8,
        "optim.lr": 1e-3,
        "trainer.total_steps": 2,
        "trainer.save_freq": 0,
        "trainer.output_dir": str(folder / "run"),
    }


class DeviceSuite(Suite):
    def test_computes_and_accounts_for_memory(self) -> None:
        device = self.fresh()
        assert device.available()
        ones = torch.ones(512, 512, dtype=device.dtype, device=device.activate())
        product = ones @ ones
        device.synchronize()
        assert product.eq(512).all()
        free, total = device.memory()
        assert 0 < free < total
        assert device.peak_memory() >= ones.nbytes
        assert torch.distributed.is_backend_available(device.collective_backend)


class LauncherSuite(Suite):
    def test_workers_keep_objects_and_report_errors(self) -> None:
        def keep(namespace: dict[str, Any], value: int) -> None:
            namespace["kept"] = 6 // value

        async def recall(namespace: dict[str, Any]) -> int:
            return namespace["kept"]

        async def exercise(launcher: Any) -> None:
            try:
                workers = (await launcher.start(Cpu(), {"policy": None}))["policy"]
                for rank in range(workers.size):
                    await workers.call(rank, keep, rank + 1)
                for rank in range(workers.size):
                    assert await workers.call(rank, recall) == 6 // (rank + 1)
                with pytest.raises(Exception, match="by zero"):
                    await workers.call(0, keep, 0)
            finally:
                await launcher.close()

        asyncio.run(exercise(self.fresh()))


class LoggerSuite(Suite):
    def test_takes_any_metrics_and_changes_none(self, tmp_path: Path) -> None:
        logger = self.fresh()
        logger.start(compose("grpo", tiny_run(tmp_path)), tmp_path, 2)
        steps = [{"val/count": 3, "val/reward/mean": 0.5}, {"loss": 1.0, "grad_norm": math.inf, "time/step": 2.0}]
        for step, metrics in enumerate(steps):
            logger.log(step, given := dict(metrics))
            assert given == metrics
        logger.close()


class _ResumingSuite(Suite):
    group: ClassVar[str]
    settings: ClassVar[dict[str, Any]] = {}  # beyond those of a tiny run

    def run(self, folder: Path, **trainer: Any) -> rlcore.Result:
        settings = tiny_run(folder)
        if gives_episodes(component := self.fresh()):
            settings = {key: value for key, value in settings.items() if not key.startswith(("rollout.", "reward."))}
        settings |= {self.group: component} | self.settings
        return rlcore.run("grpo", settings | {f"trainer.{key}": value for key, value in trainer.items()})

    def test_stopped_run_goes_on_as_the_uninterrupted_one(self, tmp_path: Path) -> None:
        self.run(tmp_path / "a", stop_after_step=1)
        resumed, whole = ([line["grad_norm"] for line in self.run(tmp_path / n).metrics if line["step"]] for n in "ab")
        assert resumed == whole
        assert len(whole) == 2
        assert min(whole) > 0


class SourceSuite(_ResumingSuite):
    group = "source"


class CheckpointFormatSuite(_ResumingSuite):
    group = "checkpoint"

    def test_weights_are_the_final_models(self, tmp_path: Path) -> None:
        final = load_file(f"{self.run(tmp_path, save_freq=2).model_path}/model.safetensors")
        stored = self.fresh().weights(Folder(tmp_path / "run/checkpoints/step_2/policy"))
        assert_tensors_agree(
            {name: tensor.copy_to(torch.empty(tensor.shape)) for name, tensor in stored.items()}, final, 0
        )
