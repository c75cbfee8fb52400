"""Metrics in TensorBoard, Weights & Biases and MLflow. Each takes its own settings from its usual variables."""

import math
import os
import time
import uuid
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from rlcore.config import Config
from rlcore.config.recipe import flat_settings
from rlcore.contracts import Metrics


@dataclass
class TensorBoard:
    def __post_init__(self) -> None:
        _require("tensorboard")

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        self._folder, self._writer = folder / "tensorboard", None

    def log(self, step: int, metrics: Metrics) -> None:
        # Opened at the first step, to hide what an interrupted run logged from there on.
        writer: Any = self._writer or _require("torch.utils.tensorboard").SummaryWriter(self._folder, purge_step=step)
        self._writer = writer
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@dataclass
class WeightsAndBiases:
    def __post_init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        _require("wandb")

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        file = folder / "wandb_run"  # so that a resumed run goes on in the same one
        if not file.exists():
            file.write_text(uuid.uuid4().hex)
        names = {"project": config.trainer.project_name, "name": config.trainer.experiment_name or folder.name}
        settings = flat_settings(config)
        self._run = _require("wandb").init(**names, id=file.read_text(), resume="allow", dir=folder, config=settings)
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint's

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


@dataclass
class MLflow:
    def __post_init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        _require("mlflow")

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        mlflow, file, trainer = _require("mlflow"), folder / "mlflow_run", config.trainer
        self._client = client = mlflow.MlflowClient()
        if not file.exists():
            known = client.get_experiment_by_name(trainer.project_name)
            experiment = known.experiment_id if known else client.create_experiment(trainer.project_name)
            run = client.create_run(experiment, run_name=trainer.experiment_name or folder.name).info.run_id
            parameters = [mlflow.entities.Param(key, str(value)[:500]) for key, value in flat_settings(config).items()]
            client.log_batch(run, params=parameters)
            file.write_text(run)
        self._run = file.read_text()

    def log(self, step: int, metrics: Metrics) -> None:
        metric, now = _require("mlflow").entities.Metric, int(time.time() * 1000)
        self._client.log_batch(self._run, [metric(k, v, now, step) for k, v in metrics.items() if math.isfinite(v)])

    def close(self) -> None:
        self._client.set_terminated(self._run)


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(
            f"{error}. Install it with `pip install {module}`, or take it out of trainer.logger."
        ) from None
