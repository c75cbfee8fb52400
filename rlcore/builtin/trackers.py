"""These loggers send metrics to TensorBoard, W&B and MLflow, which read their usual environment variables."""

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
    """Writes TensorBoard event files to tensorboard/ in the run's folder."""

    def __post_init__(self) -> None:
        _require("tensorboard")

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Choose the folder for the event files, which are opened at the first step."""
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def log(self, step: int, metrics: Metrics) -> None:
        """Write each metric as a scalar, and flush."""
        if not self._writer:
            # Opening at the first step lets purge_step hide what an interrupted run logged from that step on.
            self._writer = _require("torch.utils.tensorboard").SummaryWriter(self._folder, purge_step=step)
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        """Close the event file, if any step was logged."""
        if self._writer:
            self._writer.close()


@dataclass
class WeightsAndBiases:
    """Logs to Weights & Biases, without sending the command line, console output or source code."""

    supports = (LoggerCapability.OUTCOME,)

    def __post_init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        _require("wandb")
        self._outcome: Outcome = "finished"

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Create a W&B run, or resume the one whose id is stored in `folder`."""
        wandb = _require("wandb")
        file = folder / "wandb_run"  # the stored id lets a resumed run go on in the same W&B run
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
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint's

    def log(self, step: int, metrics: Metrics) -> None:
        """Send the metrics, with "step" as their x-axis."""
        self._run.log({"step": step, **metrics})

    def set_outcome(self, outcome: Outcome) -> None:
        """Keep the outcome, which `close` turns into an exit code."""
        self._outcome = outcome

    def close(self) -> None:
        """Finish the W&B run, and mark it as preempted if it was stopped."""
        if self._outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if self._outcome == "finished" else 1)


@dataclass
class MLflow:
    """Logs to the MLflow server or store that MLFLOW_TRACKING_URI names."""

    supports = (LoggerCapability.OUTCOME,)

    def __post_init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # the printed URL would show its password
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        _require("mlflow")
        self._outcome: Outcome = "finished"
        self._unsent_parameters: list[Any] = []
        self._unsent_metrics: list[Any] = []
        self._names: set[str] = set()

    def start(self, config: Config, folder: Path, total_steps: int) -> None:
        """Create an MLflow run, or reopen the one whose id is stored in `folder`."""
        mlflow = _require("mlflow")
        file = folder / "mlflow_run"  # the stored id lets a resumed run go on in the same MLflow run
        try:
            self._client = mlflow.MlflowClient()
            with _server_errors_as_outages():
                if not (file.exists() and self._reopen(file.read_text())):
                    file.write_text(self._create_run(config, folder))
        except mlflow.MlflowException as error:
            raise UsageError(f"trainer.logger: MLflow cannot start. Check MLFLOW_TRACKING_URI: {error}") from error
        self._run = file.read_text()

    def log(self, step: int, metrics: Metrics) -> None:
        """Send the metrics under names that MLflow accepts, with any that an outage has held up."""
        metric = _require("mlflow").entities.Metric
        now = int(time.time() * 1000)
        named = {_mlflow_name(name): value for name, value in metrics.items()}
        self._names.update(named)
        self._unsent_metrics += [metric(self._storable(name), float(value), now, step) for name, value in named.items()]
        self._send()

    def set_outcome(self, outcome: Outcome) -> None:
        """Keep the outcome, which `close` turns into the MLflow run's status."""
        self._outcome = outcome

    def close(self) -> None:
        """Send what is left, and end the MLflow run even if that fails."""
        try:
            self._send()
        finally:
            self._client.set_terminated(self._run, _MLFLOW_STATUS[self._outcome])

    def _reopen(self, run: str) -> bool:
        """Return False if the store does not have that run, as when MLFLOW_TRACKING_URI has changed."""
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
        """Send the queued values. After an outage they stay queued, and after a refusal they are dropped."""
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
        """Rename a metric for a file store, where val/count/mean and val/count would be a folder and a file."""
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
    """Raise ConnectionError for a 5xx or 429 status. MLflow also gives a failed connection the status 500."""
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
