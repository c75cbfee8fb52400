"""The real hub client, against a stand-in for the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from runs import free_port

from rlcore.cli import main
from rlcore.testing import tiny_model


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        if status := {"Bearer good": 0, "Bearer read-only": 403}.get(self.headers["Authorization"], 401):
            self.answer({"error": "refused"}, status)
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            hub.private = (
                hub.private if hub.private is not None else asked.get("private") or asked.get("visibility") == "private"
            )
            self.answer({"url": f"http://127.0.0.1:{hub.server_port}/me/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer({"commitUrl": f"http://127.0.0.1:{hub.server_port}/me/model/commit/1", "commitOid": "1"})
        else:
            self.answer({"error": "unknown"}, 404)

    def do_GET(self):
        self.answer({"id": "me/model", "private": self.server.private, "sha": "0" * 40})

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.private = {}, None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "good")
        yield server
        server.shutdown()


def push(folder):
    return main(["export", str(tiny_model(folder / "model")), str(folder / "out"), "--push", "me/model", "--private"])


def test_every_file_arrives_in_a_private_repository(hub, tmp_path):
    assert push(tmp_path) == 0
    assert hub.private
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize(
    ("token", "words"),
    [
        ("", "there is no token"),
        ("stale", "does not accept the token"),
        ("read-only", "no permission"),
        ("good", "is public"),
    ],
)
def test_refusal_is_explained_and_the_local_copy_stays(hub, tmp_path, monkeypatch, capsys, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.private = words != "is public"
    assert push(tmp_path) == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").exists()
    assert not hub.files


def test_no_network_is_explained(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert push(tmp_path) == 1
    assert "cannot be reached" in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").exists()
