"""Metrics in TensorBoard, Weights & Biases and MLflow. Each takes its own settings from its usual variables."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rlcore.config import Config
from rlcore.config.recipe import flat_settings
from rlcore.contracts import LoggerCapability, Metrics, Outcome
from rlcore.errors import UsageError
from rlcore.runtime.redaction import scrubbed
from rlcore.trainer.recording.background_logger import PATIENCE_S, is_outage

# Unless told otherwise, W&B collects each of these, and any of them can hold a secret.
_WANDB_PRIVACY = {
    "x_disable_meta": True,  # the command line
    "console": "off",  # all that the process prints
    "disable_git": True,  # the remote's URL
    "save_code": False,  # the script, the notebook and the uncommitted diff
    "disable_code": True,
    "sagemaker_disable": True,  # a SageMaker job's hyperparameters, as they were typed
}
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MLFLOW_NAME_BYTES = 240  # its limit is 250
_MLFLOW_BATCH = 1000  # the most metrics in one request


@dataclass
class TensorBoard:
    def __post_init__(self) -> None:
        _require("tensorboard")

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def log(self, step: int, metrics: Metrics) -> None:
        if not self._writer:
            # Opened at the first step, to hide what an interrupted run logged from there on.
            self._writer = _require("torch.utils.tensorboard").SummaryWriter(self._folder, purge_step=step)
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@dataclass
class WeightsAndBiases:
    supports = (LoggerCapability.OUTCOME,)

    def __post_init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        _require("wandb")
        self._outcome: Outcome = "finished"

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        wandb = _require("wandb")
        file = folder / "wandb_run"  # so that a resumed run goes on in the same one
        if not file.exists():
            file.write_text(uuid.uuid4().hex)
        settings: dict[str, Any] = dict(_WANDB_PRIVACY)
        if "finish_timeout" in wandb.Settings.model_fields:  # without it, an outage keeps the process from exiting
            settings["finish_timeout"] = PATIENCE_S * 0.8
            settings["finish_timeout_raises"] = True
        try:
            self._run = wandb.init(
                project=scrubbed(config.trainer.project_name),
                name=scrubbed(config.trainer.experiment_name or folder.name),
                id=file.read_text(),
                resume="allow",
                dir=folder,
                config=flat_settings(config),
                settings=wandb.Settings(**settings),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise UsageError(
                f"trainer.logger: W&B cannot start. Correct this, or set WANDB_MODE=offline: {error}"
            ) from error
        except wandb.errors.CommError as error:
            raise ConnectionError(str(error)) from error
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint's

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def set_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def close(self) -> None:
        if self._outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if self._outcome == "finished" else 1)


@dataclass
class MLflow:
    supports = (LoggerCapability.OUTCOME,)

    def __post_init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # which it prints with its password
        _require("mlflow")
        self._outcome: Outcome = "finished"
        self._unsent_parameters: list[Any] = []
        self._unsent_metrics: list[Any] = []
        self._names: set[str] = set()

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        mlflow = _require("mlflow")
        file = folder / "mlflow_run"  # so that a resumed run goes on in the same one
        try:
            self._client = mlflow.MlflowClient()
            with _server_errors_as_outages():
                if not (file.exists() and self._reopen(file.read_text())):
                    file.write_text(self._create_run(config, folder))
        except mlflow.MlflowException as error:
            raise UsageError(f"trainer.logger: MLflow cannot start. Check MLFLOW_TRACKING_URI: {error}") from error
        self._run = file.read_text()

    def log(self, step: int, metrics: Metrics) -> None:
        metric = _require("mlflow").entities.Metric
        now = int(time.time() * 1000)
        named = {_mlflow_name(name): value for name, value in metrics.items()}
        self._names.update(named)
        self._unsent_metrics += [metric(self._storable(name), float(value), now, step) for name, value in named.items()]
        self._send()

    def set_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def close(self) -> None:
        try:
            self._send()
        finally:
            self._client.set_terminated(self._run, _MLFLOW_STATUS[self._outcome])

    def _reopen(self, run: str) -> bool:
        """False if the store does not have that run, as when MLFLOW_TRACKING_URI has changed."""
        try:
            if self._client.get_run(run).info.lifecycle_stage == "deleted":
                return False
        except _require("mlflow").MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        self._client.update_run(run, status="RUNNING")
        return True

    def _create_run(self, config: Config, folder: Path) -> str:
        project = scrubbed(config.trainer.project_name)
        known = self._client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else self._client.create_experiment(project)
        run = self._client.create_run(experiment, run_name=scrubbed(config.trainer.experiment_name or folder.name))
        parameter = _require("mlflow").entities.Param
        self._unsent_parameters = [parameter(key, str(value)[:500]) for key, value in flat_settings(config).items()]
        return run.info.run_id

    def _send(self) -> None:
        """What an outage holds up is sent with a later step. What the server refuses would be refused again."""
        for kind, unsent in (("params", self._unsent_parameters), ("metrics", self._unsent_metrics)):
            while batch := unsent[:_MLFLOW_BATCH]:
                try:
                    with _server_errors_as_outages():
                        self._client.log_batch(self._run, **{kind: batch}, synchronous=True)
                except Exception as error:
                    if not is_outage(error):
                        del unsent[: len(batch)]
                    raise
                del unsent[: len(batch)]

    def _storable(self, name: str) -> str:
        """A store of files cannot hold val/count/mean beside val/count, which would be a folder and a file."""
        if urlsplit(self._client.tracking_uri).scheme not in ("", "file"):
            return name
        return re.sub("/", lambda slash: "_/" if name[: slash.start()] in self._names else "/", name)


def _mlflow_name(name: str) -> str:
    """MLflow takes only names that are short, plain paths. Where a name loses something, a hash keeps it distinct."""
    spelled = name.replace("@", "_at_")
    parts = [re.sub(r"[^\w.\- :]|^\.*$|^\.\.", "_", part) for part in spelled.split("/")]
    allowed = "/".join(parts)
    if allowed == spelled and len(allowed.encode()) <= _MLFLOW_NAME_BYTES:
        return allowed
    if len(encoded := allowed.encode()) > _MLFLOW_NAME_BYTES:
        half = _MLFLOW_NAME_BYTES // 2
        allowed = encoded[: half - 1].decode(errors="ignore") + "_" + encoded[-half:].decode(errors="ignore")
    return f"{allowed}-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:6]}"


@contextmanager
def _server_errors_as_outages() -> Iterator[None]:
    """MLflow gives a failed connection the status 500 too."""
    try:
        yield
    except _require("mlflow").MlflowException as error:
        if error.get_http_status_code() >= 500 or error.get_http_status_code() == 429:
            raise ConnectionError(str(error)) from error
        raise


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(
            f"{error}. Install it with `pip install {module}`, or take it out of trainer.logger."
        ) from None
