import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import scenarios
import torch
from runs import lines, run_all, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

import rlcore
from rlcore.checkpoints.dcp_format import DcpFormat
from rlcore.checkpoints.manifest import Manifest, Role
from rlcore.cli import main
from rlcore.contracts import EngineState
from rlcore.testing import ARCHITECTURES
from rlcore.weights.quantised import read_model
from rlcore.weights.storage import Folder
from rlcore.weights.tensor_names import FileLayout

VERSION_1 = Path(__file__).parent / "version_1"


def export(*arguments):
    return main(["export", *map(str, arguments)])


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A run of each architecture on three ranks, among which no tensor divides."""
    root, brief = tmp_path_factory.mktemp("sharded"), {"trainer.total_steps": 1, "trainer.save_freq": 1}
    run_all(root, [("sft", scenarios.sft(root / name, name) | brief) for name in ARCHITECTURES], ranks=3)
    return root


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sharded_checkpoint_exports_as_the_final_model(sharded, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("rlcore.weights.tensor_files._SLAB", 500)
    run = sharded / architecture / "run"
    assert export(run / "checkpoints/step_1", tmp_path / "out", "--shard-gb", 1e-4, "--verify", run / "model") == 0
    assert len(list(tmp_path.glob("out/model-*-of-*.safetensors"))) > 2
    assert weights(tmp_path / "out") == weights(run / "model") != weights(run.parent / "base")
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_dtype_is_a_choice_but_the_expert_bias_stays_fp32(sharded, tmp_path):
    assert export(sharded / "deepseek_v3/run", tmp_path, "--dtype", "bfloat16") == 0
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert tensor.dtype == torch.bfloat16 or ".mlp.gate." in name
        assert tensor.dtype == torch.float32 or "correction_bias" not in name
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_verify_names_what_differs_and_keeps_the_export(sharded, tmp_path, capsys):
    assert export(sharded / "llama/run", tmp_path, "--verify", sharded / "llama/base") == 1
    assert "model.embed_tokens.weight differs by up to" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").exists()


def test_full_folder_and_damaged_shard_are_refused(sharded, tmp_path, capsys):
    assert export(sharded / "llama/run", sharded / "llama/base") == 2
    copy = shutil.copytree(sharded / "llama/run/checkpoints/step_1", tmp_path / "copy")
    (copy / "policy/model-00001.safetensors").unlink()
    assert export(copy, tmp_path / "out") == 2
    assert "model-00001.safetensors is missing" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_inspect_tells_the_layout(sharded, capsys):
    assert main(["inspect", str(sharded / "llama/run")]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("1 of 1", "dcp, version 1", "3 workers", "model, optimizer, extra"))


def test_value_model_is_exported_as_any_other(sharded, tmp_path):
    critic = AutoModelForTokenClassification.from_pretrained(sharded / "qwen3_moe/base", num_labels=1)
    critic.save_pretrained(tmp_path / "critic")
    views = FileLayout.of(critic, read_model(Folder(tmp_path / "critic"))).views
    state, folder = EngineState(critic.state_dict(), {}, views), Folder(tmp_path / "step_1")
    DcpFormat().save(SimpleNamespace(state=lambda: state), folder / "critic", ["model"])()
    (folder / "critic").write("config.json", critic.config.to_json_string().encode())
    manifest = Manifest.read(Folder(sharded / "qwen3_moe/run/checkpoints/step_1"))
    manifest.roles = {"critic": Role(1, 1, "float32", ["config.json"])}
    manifest.files = {path.removeprefix(f"{folder}/"): digest for path, digest in folder.written.items()}
    manifest.commit(folder)
    assert export(folder, tmp_path / "out", "--role", "critic") == 0
    loaded = AutoModelForTokenClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), critic.state_dict(), atol=0, rtol=0)


def test_remote_code_travels_with_the_checkpoint_and_runs_only_on_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    settings, file = scenarios.sft(tmp_path) | {"trainer.save_freq": 4}, tmp_path / "base/config.json"
    (tmp_path / "base/own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "own", "auto_map": classes}))
    with pytest.raises(rlcore.UsageError, match="trust_remote_code=true"):
        rlcore.run("sft", settings)
    rlcore.run("sft", settings | {"model.trust_remote_code": True})
    assert export(tmp_path / "run", tmp_path / "out") == 0
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)).__name__ == "Own"


def test_checkpoint_of_version_1_still_opens(tmp_path, monkeypatch):
    """It was saved on two ranks. expected.jsonl is what its run went on to."""
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))
    assert main(["inspect", "run"]) == 0
    assert export("run", "exported") == 0
    assert AutoModelForCausalLM.from_pretrained("exported")
    for found, expected in zip(rlcore.run("run/config.yaml").metrics, lines("expected.jsonl"), strict=True):
        assert [found["loss"], found["grad_norm"]] == pytest.approx(
            [expected["loss"], expected["grad_norm"]], 1e-4, 1e-6
        )
    replay = {"source": "replay", "source.path": "run", "trainer.output_dir": "replayed", "trainer.total_steps": 2}
    replayed = rlcore.run("run/config.yaml", replay).metrics[1]
    assert replayed["grad_norm"] == pytest.approx(lines("expected.jsonl")[1]["grad_norm"], 1e-4)
