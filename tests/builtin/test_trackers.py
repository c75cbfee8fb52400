"""Each tracker's real library, writing to local files, and loggers that fail or hang."""

import json
import signal
import sqlite3
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import scenarios
from runs import finish, lines, python, start, wait_until

import rlcore
from rlcore.builtin.trackers import MLflow
from rlcore.config.compose import compose
from rlcore.errors import RunStopped
from rlcore.trainer.recording import background_logger
from rlcore.trainer.recording.background_logger import running_logger

SOURCES = ["openai/gsm8k", "a+b", "a*b", "count", "../up", "two//parts/", "数学 (hard)", "long" * 80]

# Trains with secrets in its own code, in its output, in its settings and on its command line.
PROGRAM = """
import gc, json, os, signal, sys
import rlcore

IN_THE_CODE = "SECRET-in-the-code"
run = rlcore.run
gc.freeze()

def reward(completion_ids, passwd, url, ending):
    print("Logging in with", passwd, url, os.environ["SERVICE_API_KEY"])
    if ending == "error":
        raise rlcore.RunError(f"{passwd} is refused")
    if ending == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    return [sum(ids) % 2 for ids in completion_ids]

for recipe, settings in json.load(open(sys.argv[1])):
    try:
        run(recipe, settings | ({"reward.function": reward} if recipe == "grpo" else {}))
    except rlcore.RunError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the runs `resumed`, `rl`, `error` and `signal`, all from one process."""
    root = tmp_path_factory.mktemp("trackers")
    inputs = tmp_path_factory.mktemp("inputs")
    sft = scenarios.sft(inputs / "sft")
    rows = [{"question": f"Why {number}?", "data_source": source} for number, source in enumerate(SOURCES)]
    (inputs / "val.jsonl").write_text("\n".join(map(json.dumps, rows)))
    grpo = scenarios.grpo(inputs / "grpo") | {"trainer.total_steps": 2}
    grpo |= {"reward.kwargs.passwd": "SECRET-in-a-setting", "reward.kwargs.url": "http://me:SECRET@in/a-url@host"}
    jobs = [
        ("sft", "resumed", sft | {"trainer.stop_after_step": 2}),
        ("sft", "resumed", sft),
        ("grpo", "rl", grpo | {"reward.kwargs.ending": "", "data.val_files": str(inputs / "val.jsonl")}),
        ("grpo", "error", grpo | {"reward.kwargs.ending": "error"}),
        ("grpo", "signal", grpo | {"reward.kwargs.ending": "signal"}),
    ]
    trackers = {"trainer.logger": ["tensorboard", "wandb", "mlflow"], "trainer.project_name": "p"}
    jobs = [(recipe, own | trackers | {"trainer.output_dir": str(root / name)}) for recipe, name, own in jobs]
    (inputs / "jobs.json").write_text(json.dumps(jobs))
    (inputs / "train.py").write_text(PROGRAM)
    for command in ("init -q", "remote add origin https://SECRET-in-the-remote:x-oauth-basic@127.0.0.1/code.git"):
        subprocess.run(["git", *command.split()], cwd=inputs, check=True)

    variables = {"HOME": str(root), "WANDB_MODE": "offline", "WANDB_SAVE_CODE": "true"}
    variables |= {"MLFLOW_TRACKING_URI": (root / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "SERVICE_API_KEY": "SECRET-in-a-variable"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        command = python("train.py", "jobs.json", "judge.api_key=SECRET-on-the-command-line")
        status, output = finish(start(command, cwd=inputs))
        assert status == 0, output
        assert "The logger" not in output, output
        yield root


def losses(folder):
    return pytest.approx({line["step"]: line["loss"] for line in lines(folder / "metrics.jsonl")})


def mlflow_run(folder):
    import mlflow

    return mlflow.MlflowClient().get_run((folder / "mlflow_run").read_text())


def wandb_records(folder):
    """Reads W&B's log: blocks of 32 KiB that hold parts of protobuf records, each after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data = file.read_bytes()
        position = 7
        record = b""
        while position + 7 <= len(data):
            if (left := -position % 32768) < 7:
                position += left
            size = int.from_bytes(data[position + 4 : position + 6], "little")
            record += data[position + 7 : position + 7 + size]
            if data[position + 6] in (1, 4):  # a whole record, or its last part
                yield Record.FromString(record)
                record = b""
            position += 7 + size


def test_tensorboard(root):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(root / "resumed/tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == losses(root / "resumed")


def test_mlflow(root):
    import mlflow

    run = mlflow_run(root / "resumed")
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert {metric.step: metric.value for metric in history} == losses(root / "resumed")
    assert run.data.params["optim.lr"] == "0.001"


def test_weights_and_biases(root):
    folder = root / "resumed"
    files = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(folder / 'wandb_run').read_text()}.wandb"}
    recorded = b"".join(file.read_bytes() for file in files)
    assert all(f"{line['loss']!r}".encode()[:12] in recorded for line in lines(folder / "metrics.jsonl"))


def test_mlflow_has_every_validation_metric_whatever_its_name(root):
    expected = {name: value for line in lines(root / "rl/metrics.jsonl") for name, value in line.items()}
    del expected["step"]
    logged = mlflow_run(root / "rl").data.metrics
    assert sum(name.endswith("/mean@1") for name in expected) == len(SOURCES) + 1
    assert sorted(logged.values()) == sorted(expected.values())
    assert logged["val/mean_at_1"] == expected["val/mean@1"]
    assert logged["val/openai/gsm8k/mean_at_1"] == expected["val/openai/gsm8k/mean@1"]


def test_no_file_of_a_run_or_a_tracker_holds_a_secret(root):
    files = [file for file in root.rglob("*") if file.is_file()]
    assert {".wandb", ".log", ".yaml"} <= {file.suffix for file in files}
    assert [file for file in files if b"SECRET" in file.read_bytes()] == []
    assert "secret-not-stored" in mlflow_run(root / "rl").data.params["reward.kwargs"]


def test_trackers_record_how_each_run_ended(root):
    statuses = {name: mlflow_run(root / name).info.status for name in ("rl", "error", "signal")}
    assert (statuses["rl"], statuses["error"]) == ("FINISHED", "FAILED")
    assert statuses["signal"] == "KILLED"
    exits = {name: [r.exit.exit_code for r in wandb_records(root / name) if r.HasField("exit")] for name in statuses}
    assert exits == {"rl": [0], "error": [1], "signal": [1]}


def test_stopped_mlflow_run_is_killed_and_runs_again_when_resumed(root, settings, tmp_path):
    config = compose("grpo", settings)
    with pytest.raises(RunStopped), running_logger(MLflow(), config, tmp_path, 2):
        raise RunStopped(signal.SIGTERM.name)
    stopped = mlflow_run(tmp_path).info
    with running_logger(MLflow(), config, tmp_path, 2):
        resumed = mlflow_run(tmp_path).info
    assert (stopped.status, resumed.status) == ("KILLED", "RUNNING")
    assert stopped.run_id == resumed.run_id


class MLflowServer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status = self.server.status
        if status == 200:
            self.server.metrics += [(int(metric["step"]), metric["value"]) for metric in body.get("metrics", [])]
        self.send_response(status)
        self.end_headers()
        answer = {"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "1", "lifecycle_stage": "active"}}}
        self.wfile.write(json.dumps(answer | {"run_info": answer["run"]["info"]}).encode() if status == 200 else b"No")

    do_GET = do_POST


def test_mlflow_gets_the_steps_of_an_outage_afterwards(settings, tmp_path, monkeypatch, caplog, capsys):
    config = compose("grpo", settings)
    with ThreadingHTTPServer(("127.0.0.1", 0), MLflowServer) as server:
        server.metrics = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:in-the-uri@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        server.status = 401
        with (
            pytest.raises(rlcore.UsageError, match="MLFLOW_TRACKING_URI"),
            running_logger(MLflow(), config, tmp_path, 3),
        ):
            pass
        server.status = 503
        with running_logger(MLflow(), config, tmp_path, 3) as logger:
            assert "MLflow could not start" in caplog.text
            server.status = 200
            logger.log(1, {"loss": 0.1})
            wait_until(lambda: server.metrics)
            server.status = 503
            logger.log(2, {"loss": 0.2})
            wait_until(lambda: "MLflow failed at step 2" in caplog.text)
            server.status = 200
            logger.log(3, {"loss": 0.3})
        server.shutdown()
    assert server.metrics == [(1, 0.1), (2, 0.2), (3, 0.3)]
    assert "in-the-uri" not in capsys.readouterr().out


class Database:
    """A plugin's logger with only start, log and close. SQLite wants all three on one thread."""

    def start(self, config, folder, total_steps):
        self.connection = sqlite3.connect(folder / "steps.db")
        self.connection.execute("create table steps (step)")

    def log(self, step, metrics):
        if step == 2:
            raise RuntimeError("the tracker is down")
        self.connection.execute("insert into steps values (?)", (step,))

    def close(self):
        self.connection.commit()
        self.connection.close()


def test_run_goes_on_past_loggers_that_fail_or_hang(tmp_path, monkeypatch, caplog):
    released = threading.Event()

    class Hanging:
        def start(self, *_):
            pass

        def log(self, step, metrics):
            released.wait()

        close = start

    monkeypatch.setattr(background_logger, "PATIENCE_S", 1.0)
    for logger in (Database, Hanging):
        monkeypatch.setattr(scenarios, logger.__name__, logger, raising=False)
    result = rlcore.run(
        "sft", scenarios.sft(tmp_path) | {"trainer.logger": ["scenarios:Database", "scenarios:Hanging"]}
    )
    released.set()
    assert result.model_path.exists()
    assert sqlite3.connect(tmp_path / "run/steps.db").execute("select * from steps").fetchall() == [(1,), (3,), (4,)]
    assert "Database failed at step 2 (RuntimeError: the tracker is down)" in caplog.text
    assert "Hanging has not answered" in caplog.text
