"""The real hub client, against a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from runs import free_port, wait_until
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlcore.checkpoints import hub as rlcore_hub
from rlcore.cli import main
from rlcore.testing import tiny_model
from rlcore.weights import read_weights


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        if status := {"Bearer good": 0, "Bearer read-only": 403}.get(self.headers["Authorization"], 401):
            self.answer({"error": "refused"}, status)
        elif self.path == "/api/repos/create":
            hub.asked = json.loads(body)
            if hub.private is None:
                hub.private = hub.asked.get("private") or hub.asked.get("visibility") == "private"
            self.answer({"url": f"http://127.0.0.1:{hub.server_port}/me/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in self.path:
            hub.commits += 1
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.answer({"commitUrl": f"http://127.0.0.1:{hub.server_port}/me/model/commit/1", "commitOid": "1"})
        else:
            self.answer({"error": "unknown"}, 404)

    def do_GET(self):
        hub = self.server
        if "/resolve/" in self.path:
            if (data := hub.files.get(self.path.rpartition("/")[2])) is None:
                self.answer({"error": "unknown"}, 404, {"X-Error-Code": "EntryNotFound"})
            else:
                self.answer(data, headers={"ETag": hashlib.sha1(data).hexdigest()})
        elif "/tree/" in self.path:
            files = hub.files.items()
            self.answer(
                [{"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files]
            )
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer({"id": "me/model", "private": hub.private, "sha": "0" * 40, "siblings": siblings})

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": "0" * 40, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        server.private = None
        server.commits = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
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


def test_without_the_flag_the_owner_s_default_visibility_holds(hub, tmp_path):
    assert main(["export", str(tiny_model(tmp_path / "model")), str(tmp_path / "out"), "--push", "me/model"]) == 0
    assert not {"private", "visibility"} & hub.asked.keys()


def test_each_push_replaces_the_earlier_model_in_one_commit(hub, tmp_path):
    own = {".gitattributes": b"", "README.md": b"My card", "results.json": b"{}", "v1/model.safetensors": b"older"}
    hub.files = own | {"pytorch_model.bin": b"old", "adapter_config.json": b"{}", "added_tokens.json": b"{}"}
    model = str(tiny_model(tmp_path / "model"))
    shards = []
    for count, shard_gb in enumerate(["1", "0.00005", "0.0001", "1"], start=1):
        out = tmp_path / f"out{count}"
        assert main(["export", model, str(out), "--shard-gb", shard_gb, "--push", "me/model"]) == 0
        assert hub.files == own | {file.name: file.read_bytes() for file in out.iterdir()}
        assert hub.commits == count
        shards.append(len(list(out.glob("*.safetensors"))))
    assert shards[1] > shards[2] > shards[3] == 1


@pytest.mark.parametrize(("base", "kept"), [("other/base", []), ("me/model", ["config.json", "model.safetensors"])])
def test_adapter_replaces_a_model_unless_that_is_its_base(hub, tmp_path, base, kept):
    hub.files = {"config.json": b"{}", "model.safetensors": b"whole"}
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    rlcore_hub.push(tmp_path, "me/model", private=False)
    assert sorted(hub.files) == ["adapter_config.json", *kept]


def test_model_with_only_bin_files_is_read_and_no_conversion_is_asked_for(hub, tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    hub.files = {name: (folder / name).read_bytes() for name in ("config.json", "pytorch_model.bin")}
    conversions = []  # the real function calls a service whose address is fixed
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **_: conversions.append(args))

    read = read_weights("me/model")
    assert all(torch.equal(read[name].rows(0, len(tensor)), tensor) for name, tensor in tensors.items())
    AutoModelForCausalLM.from_pretrained("me/model")  # as a user's reward may
    assert not conversions

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION")
    AutoModelForCausalLM.from_pretrained("me/model")
    wait_until(lambda: conversions, seconds=10)  # so this test would notice
