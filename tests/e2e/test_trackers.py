"""Each tracker's real library, writing to local files, in a run that is stopped and resumed."""

import pytest
import scenarios
from runs import lines, run_all


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("trackers")
    settings = scenarios.sft(root) | {"trainer.logger": ["tensorboard", "wandb", "mlflow"], "trainer.project_name": "p"}
    with pytest.MonkeyPatch.context() as patch:
        variables = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": (root / "mlruns").as_uri(), "HOME": str(root)}
        for name, value in (
            variables | {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
        ).items():
            patch.setenv(name, value)
        run_all(root, [("sft", settings | {"trainer.stop_after_step": 2}), ("sft", settings)])
        yield root / "run"


def losses(folder):
    return pytest.approx({line["step"]: line["loss"] for line in lines(folder / "metrics.jsonl")})


def test_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == losses(folder)


def test_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("p").experiment_id])
    assert {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "loss")} == losses(
        folder
    )
    assert run.data.params["optim.lr"] == "0.001"


def test_weights_and_biases(folder):
    files = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(folder / 'wandb_run').read_text()}.wandb"}
    recorded = b"".join(file.read_bytes() for file in files)
    assert all(f"{line['loss']!r}".encode()[:12] in recorded for line in lines(folder / "metrics.jsonl"))
