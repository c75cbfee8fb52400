"""Against a real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import json
import os
import shutil
import subprocess
import time

import fsspec
import pytest
import scenarios
from runs import free_port, outcome, wait_until, weights

import rlcore
from rlcore.cli import main


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not shutil.which("weed") and not os.environ.get("CI"):
        pytest.skip("SeaweedFS is not installed")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", **ports}
    options |= {"s3": "true", "s3.config": folder / "users.json", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64}
    options |= {"volume.max": 40, "volume.minFreeSpace": 0, "master.peers": "none"}
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        server = subprocess.Popen(
            ["weed", "server", *(f"-{k}={v}" for k, v in options.items())], stderr=log, cwd=folder
        )
        variables = {"ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "DEFAULT_REGION": "us-east-1"}
        variables |= {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
        for name, value in variables.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            wait_until(
                lambda: server.poll() is not None or "Start Seaweed S3 API Server" in (folder / "log").read_text()
            )
            assert server.poll() is None, (folder / "log").read_text()
            fsspec.filesystem("s3").mkdir("bucket")
            yield fsspec.filesystem("s3", use_listings_cache=False)
        finally:
            server.kill()
            server.wait()


def test_run_goes_on_from_s3_when_its_own_disk_is_gone(s3, tmp_path, caplog):
    settings = scenarios.sft(tmp_path, "qwen3_moe")
    rlcore.run("sft", settings | {"trainer.output_dir": tmp_path / "whole"})
    settings |= {"trainer.checkpoint_dir": "s3://bucket/run", "trainer.save_freq": 1, "trainer.max_ckpt_to_keep": 2}
    rlcore.run("sft", settings | {"trainer.stop_after_step": 3})
    shutil.rmtree(tmp_path / "run")
    s3.pipe("bucket/run/step_3/policy/model-00000.safetensors", b"cut short")
    rlcore.run("sft", settings)
    assert "s3://bucket/run/step_3/policy/model-00000.safetensors has 9 bytes" in caplog.text
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    assert s3.glob("bucket/run/step_?/manifest.json") == [f"bucket/run/step_{step}/manifest.json" for step in (3, 4)]
    assert main(["inspect", str(tmp_path / "run")]) == 0
    assert main(["export", "s3://bucket/run", str(tmp_path / "out")]) == 0
    assert weights(tmp_path / "out") == weights(tmp_path / "whole/model")


def test_lease_keeps_a_second_run_out_until_it_lapses(s3, tmp_path):
    settings = scenarios.sft(tmp_path) | {"trainer.checkpoint_dir": "s3://bucket/leased"}
    s3.pipe("bucket/leased/.lease", json.dumps({"host": "elsewhere", "pid": 1, "time": time.time()}).encode())
    with pytest.raises(rlcore.UsageError, match="process 1 on elsewhere"):
        rlcore.run("sft", settings)
    s3.pipe("bucket/leased/.lease", json.dumps({"host": "elsewhere", "pid": 1, "time": time.time() - 61}).encode())
    assert rlcore.run("sft", settings).model_path
    assert not s3.exists("bucket/leased/.lease")


def test_wrong_credentials_show_before_the_first_step(s3, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "key", "secret": "wrong"})
    with pytest.raises(rlcore.UsageError, match="credentials"):
        rlcore.run("sft", scenarios.sft(tmp_path) | {"trainer.checkpoint_dir": "s3://bucket/other"})
