import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rlcore
from rlcore.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples/my_plugin"
OFFERS_A_LOSS = """
import rlcore

@rlcore.hookimpl
def rlcore_losses():
    return [rlcore.Component("{}", "{}")]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a one-module distribution visible."""

    def install(name, code):
        info = tmp_path / "site" / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rlcore]\n{name} = {name}\n")
        (info.parent / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(info.parent)

    return install


def test_loss_installed_with_pip_from_outside_the_checkout_trains(settings, tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    plain = rlcore.run("grpo", settings)
    scaled = rlcore.run("grpo", settings | {"loss": "scaled", "loss.scale": 2, "trainer.output_dir": tmp_path / "b"})
    assert scaled.metrics[0]["grad_norm"] == pytest.approx(2 * plain.metrics[0]["grad_norm"])


def test_component_can_come_from_a_file(settings):
    result = rlcore.run("grpo", settings | {"loss": f"{EXAMPLE}/my_plugin/loss.py:Scaled", "loss.scale": 0})
    assert result.metrics[0]["grad_norm"] == 0


def test_broken_plugins_are_listed_and_stop_only_runs_that_chose_them(install, settings, capsys):
    install("explodes", "raise RuntimeError('no driver')")
    install("misspelt", "import rlcore\n@rlcore.hookimpl\ndef rlcore_loses(): pass")
    install("half", OFFERS_A_LOSS.format("half", "absent_backend:Loss"))
    assert main(["plugins", "--json"]) == 0
    errors = {plugin["package"]: plugin["error"] for plugin in json.loads(capsys.readouterr().out)}
    assert "no driver" in errors["explodes"]
    assert "rlcore_loses" in errors["misspelt"]
    for loss, cause in (("its_loss", "no driver"), ("half", "absent_backend")):
        with pytest.raises(rlcore.UsageError, match=cause):
            rlcore.run("grpo", settings | {"loss": loss})
    assert rlcore.run("grpo", settings).metrics[-1]["grad_norm"] > 0


def test_one_name_offered_twice_names_both_packages(install, settings, capsys):
    install("rival", OFFERS_A_LOSS.format("clipped", "rival:Loss"))
    with pytest.raises(rlcore.UsageError, match="offered by rival and rlcore"):
        rlcore.run("grpo", settings)
    assert main(["plugins"]) == 2
    assert "rival and rlcore" in capsys.readouterr().err


def test_event_hooks_see_the_run(install, settings):
    hooks = {"run_started": "folder", "step_ended": "step", "checkpoint_saved": "path", "run_ended": "error"}
    code = [f"@rlcore.hookimpl\ndef rlcore_{hook}({arg}): events.append({arg})" for hook, arg in hooks.items()]
    install("watcher", "\n".join(["import rlcore", "events = []", *code]))
    result = rlcore.run("grpo", settings)
    assert sys.modules["watcher"].events == [result.output_dir, 1, 2, str(result.model_path), None]


@pytest.mark.parametrize("arguments", [["--help"], ["plugins"]])
def test_light_commands_import_neither_torch_nor_a_backend(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "rlcore", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "rlcore.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "ray"}
