"""Against a real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import errno
import http.client
import json
import os
import pickle
import re
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import scenarios
from runs import free_port, outcome, wait_until, weights

import rlcore
from rlcore.checkpoints import lease
from rlcore.checkpoints.locking import locked
from rlcore.cli import main
from rlcore.weights.storage import Folder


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


class Gateway(BaseHTTPRequestHandler):
    """Passes each request on to the S3 server, unless the test's `intercept` returns a status and a body for it."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if answer := self.server.intercept(self):
            status, body = answer
            headers = [("Content-Length", len(body))]
        else:
            connection = http.client.HTTPConnection(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            status, body = response.status, response.read()
            headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
            if response.getheader("Content-Length") is None:
                headers.append(("Content-Length", len(body)))
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
    disable_nagle_algorithm = True


@pytest.fixture
def gateway(s3, monkeypatch):
    """Folders that are opened from now on reach S3 through it. The `s3` fixture goes directly."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.block_on_close = False
        server.intercept = lambda request: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
        yield server
        server.shutdown()


def error_of(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def is_renewal(request):
    return request.command == "PUT" and request.path.endswith("/.lease")


def take_over(s3, path):
    s3.pipe(f"{path}/.lease", json.dumps({"host": "elsewhere", "pid": 1, "time": time.time()}).encode())


def contents(s3, path):
    return {file: s3.cat_file(file) for file in s3.find(path)}


def test_run_that_lost_its_lease_stops_and_changes_nothing(s3, gateway, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lease, "_LEASE_S", 2.0)
    settings = scenarios.sft(tmp_path) | {"trainer.checkpoint_dir": "s3://bucket/lost", "trainer.save_freq": 2}
    second_run = ExitStack()
    at_takeover = {}

    class Outage:
        """At step 2, refuses this run's renewals until a second run has taken the lapsed lease."""

        supports = ("inline",)

        def start(self, *_):
            pass

        close = start

        def log(self, step, metrics):
            if step == 2:
                gateway.intercept = lambda request: is_renewal(request) and error_of(403, "AccessDenied")
                wait_until(lambda: "could not be renewed" in caplog.text)
                wait_until(lambda: json.loads(s3.cat_file("bucket/lost/.lease"))["time"] < time.time() - 2)
                with monkeypatch.context() as patch:
                    patch.delitem(fsspec.config.conf, "s3")
                    second = Folder("s3://bucket/lost")
                second_run.enter_context(locked(second))
                (second / "step_2").write("manifest.json", b"the second run's")
                gateway.intercept = lambda request: None
                at_takeover.update(contents(s3, "bucket/lost"))

    monkeypatch.setattr(scenarios, "Outage", Outage, raising=False)
    settings |= {"trainer.logger": ["scenarios:Outage"]}
    with second_run:
        with pytest.raises(rlcore.RunError, match="has taken over s3://bucket/lost"):
            rlcore.run("sft", settings)
        now = contents(s3, "bucket/lost")
        holders = [json.loads(files.pop("bucket/lost/.lease"))["id"] for files in (at_takeover, now)]
        assert holders[0] == holders[1]
        assert now == at_takeover == {"bucket/lost/step_2/manifest.json": b"the second run's"}


def test_lost_lease_stops_every_kind_of_change_on_a_worker_too(s3):
    root = Folder("s3://bucket/guarded")
    with locked(root):
        root.write("old", b"kept")
        on_worker = pickle.loads(pickle.dumps(root.afresh() / "step_1"))
        root.raise_if_taken()
        with pytest.raises(lease.LeaseLost, match="process 1 on elsewhere"), on_worker.create("shard") as write:
            write(b"begun while the lease was held")
            take_over(s3, "bucket/guarded")
        s3.rm("bucket/guarded/.lease")  # the other run has finished
        for change in (lambda: root.write("new", b""), lambda: root.move("old", "new"), lambda: root.remove("old")):
            with pytest.raises(lease.LeaseLost):
                change()
        with pytest.raises(lease.LeaseLost):
            root.raise_if_taken()
    assert contents(s3, "bucket/guarded") == {"bucket/guarded/old": b"kept"}


def test_renewal_that_arrives_after_a_takeover_does_not_overwrite_it(s3, gateway):
    root = Folder("s3://bucket/late")
    with locked(root):
        gateway.intercept = lambda request: is_renewal(request) and take_over(s3, "bucket/late")
        with pytest.raises(lease.LeaseLost):
            root.claim.renew()
    assert json.loads(s3.cat_file("bucket/late/.lease"))["host"] == "elsewhere"


def test_lapsed_lease_that_nobody_took_is_renewed_even_without_conditional_writes(s3, gateway):
    def refuse_conditions(request):
        return ("If-Match" in request.headers or "If-None-Match" in request.headers) and is_renewal(request)

    gateway.intercept = lambda request: refuse_conditions(request) and error_of(501, "NotImplemented")
    root = Folder("s3://bucket/lapsed")
    with locked(root):
        lapsed = json.loads(s3.cat_file("bucket/lapsed/.lease")) | {"time": 0}
        s3.pipe("bucket/lapsed/.lease", json.dumps(lapsed).encode())
        root.write("file", b"written")
        assert json.loads(s3.cat_file("bucket/lapsed/.lease"))["time"] > 0
    assert contents(s3, "bucket/lapsed") == {"bucket/lapsed/file": b"written"}


def test_disk_without_locks_is_leased(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "not on this file system")

    monkeypatch.setattr("fcntl.flock", flock)
    root = Folder(tmp_path)
    with locked(root):
        root.write("file", b"")
        with pytest.raises(rlcore.UsageError, match="Another run"), locked(Folder(tmp_path)):
            pass
    assert root.names() == [".lock", "file"]


def test_refused_deletes_are_said_and_leave_whole_checkpoints(s3, gateway, tmp_path, caplog):
    def refuse_deletes(request):
        """As S3 does without s3:DeleteObject: a bulk delete succeeds, with an error for each key."""
        if request.command == "DELETE":
            return error_of(403, "AccessDenied")
        if request.command == "POST" and request.path.endswith("?delete"):
            keys = re.findall(rb"<Key>.*?</Key>", request.body)
            errors = b"".join(b"<Error>%s<Code>AccessDenied</Code></Error>" % key for key in keys)
            return 200, b"<DeleteResult>%s</DeleteResult>" % errors
        return None

    gateway.intercept = refuse_deletes
    settings = scenarios.sft(tmp_path) | {"trainer.checkpoint_dir": "s3://bucket/kept", "trainer.save_freq": 1}
    settings |= {"trainer.max_ckpt_to_keep": 1, "trainer.total_steps": 2}
    rlcore.run("sft", settings | {"trainer.stop_after_step": 1})
    assert rlcore.run("sft", settings).model_path  # at once, though the first lease could not be deleted
    assert "Allow s3:DeleteObject" in caplog.text
    assert "1 old checkpoint(s) in s3://bucket/kept could not be deleted, from step_1 on" in caplog.text
    assert main(["inspect", "s3://bucket/kept/step_1"]) == 0
