"""The npu device, with and without its hardware, and what keeps the rest of rlcore free of any one device."""

import ast
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from engines import ENGINES
from npu_on_cpu import WHEEL, NpuOnCpu
from ray._private.accelerators import NPUAcceleratorManager

import rlcore
from rlcore import testing
from rlcore.cli.doctor import doctor
from rlcore.config import ModelConfig
from rlcore.config.compose import _detect_device
from rlcore.contracts import Place, RolloutSetup
from rlcore.launchers.ray_worker import device_index
from rlcore.model import Model
from rlcore.registry import Registry
from rlcore.runtime.collectives import collectives_on_loopback
from rlcore.servers.inside.weight_receiver import connect
from rlcore_ascend import device
from rlcore_ascend.device import Npu

ROOT = Path(__file__).parents[3]


@pytest.fixture
def driver(monkeypatch):
    """In place of torch_npu.npu, whose answers need the hardware."""
    driver = SimpleNamespace(selected=[], get_device_name=lambda: "Ascend910B3", mem_get_info=lambda: (50, 64))
    vars(driver).update(set_device=driver.selected.append, memory_reserved=lambda: 9, memory_allocated=lambda: 4)
    monkeypatch.setattr(device, "_npu", lambda: driver)
    monkeypatch.setattr(device, "_why_unusable", lambda: None)
    monkeypatch.setattr(device, "torch", SimpleNamespace(device=lambda *place: place))
    return driver


def test_it_is_found_and_accounts_for_itself(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert _detect_device(Registry()) == "npu"
    assert (Npu().memory(), Npu().peak_flops, Npu(peak_tflops=100).peak_flops) == ((55, 64), 295e12, 100e12)


def test_worker_given_the_device_5_of_4_to_7_selects_index_1(driver, monkeypatch):
    assert Npu.ray_resource == NPUAcceleratorManager.get_resource_name()
    assert Npu.visible_devices_variable == NPUAcceleratorManager.get_visible_accelerator_ids_env_var()
    monkeypatch.setenv("LOCAL_RANK", str(device_index("4,5,6,7", ["5"])))
    assert (Npu().activate(), driver.selected) == (("npu", 1), [1])


def test_torch_npu_has_every_function_that_the_device_and_checkpoints_call():
    called = {*re.findall(r"_npu\(\)\.(\w+)", Path(device.__file__).read_text()), "get_rng_state", "set_rng_state"}
    exported = re.search(r"__all__ = (\[.*?\])", (WHEEL / "npu/__init__.py").read_text(), re.DOTALL)[1]
    assert len(called) == 10 and called <= set(ast.literal_eval(exported))


def test_weights_travel_by_a_backend_that_is_registered_as_hccl_is(monkeypatch):
    assert re.search(r'(?s)"hccl",.{0,200}extended_api=True', (WHEEL / "_init/registry/distributed.py").read_text())

    def create(given, options):
        return dist.ProcessGroupGloo(given.store, given.group_rank, given.group_size, given.timeout)

    monkeypatch.setitem(dist.Backend._plugins, "HCCL", dist.Backend._BackendPlugin(create, True))
    with collectives_on_loopback():
        assert os.environ["HCCL_SOCKET_IFNAME"] == os.environ["GLOO_SOCKET_IFNAME"]
        invitation = {"backend": "hccl", "size": 1, "port": 1, "timeout_s": 5}
        assert connect(dist.HashStore(), 0, invitation, torch.device("cpu")).size() == 1


@pytest.mark.backend
def test_mindspeed_is_imported_before_megatron_and_sees_no_arguments(tmp_path, monkeypatch):
    with pytest.raises(rlcore.UsageError, match="needs MindSpeed"):
        Npu().prepare_backend("megatron")
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed/megatron_adaptor.py").write_text(
        "import sys\nsys.exit(f\"{sys.argv} {[name for name in sys.modules if name.startswith('megatron')]}\")"
    )
    script = """
from types import SimpleNamespace
from rlcore_ascend.device import Npu
from rlcore_megatron import checkpoint, engine
engine.MegatronEngine().start(SimpleNamespace(device=Npu()))
"""
    answer = subprocess.run([sys.executable, "-c", script, "run"], cwd=tmp_path, capture_output=True, text=True)
    assert answer.stderr.splitlines()[-1] == "['-c'] []"


@pytest.mark.parametrize(
    ("engine", "flag", "value"),
    [
        ("vllm", "--additional-config", json.dumps({"rl_config": {"enabled": True}})),
        ("sglang", "--lora-backend", "ascend"),
    ],
)
def test_servers_get_the_settings_of_their_ascend_builds(tmp_path, monkeypatch, engine, flag, value):
    monkeypatch.setenv("HCCL_HOST_SOCKET_PORT_RANGE", "60000-60050")
    rollout, model = ENGINES[engine](), Model.open(ModelConfig(str(testing.tiny_model(tmp_path))))
    rollout.setup = RolloutSetup(model, NpuOnCpu(), torch.bfloat16, places=(Place("127.0.0.1", "0", 0),))
    words, variables = rollout.command(8000, "key", tmp_path)[0], Npu().server_settings(engine)[1]
    assert words[words.index(flag) + 1] == value
    assert [variables[f"HCCL_{side}_SOCKET_PORT_RANGE"] for side in ("HOST", "NPU")] == ["60000-60050", "auto"]


def test_without_cann_it_is_passed_over_in_silence_and_doctor_says_what_is_missing(capsys, caplog):
    assert _detect_device(Registry()) != "npu" and not caplog.records and "torch_npu" not in sys.modules
    doctor()
    absent = re.findall(r"absent +device=npu +(.*)", capsys.readouterr().out)
    assert all(word in line for word, line in zip(("driver", "CANN", "torch_npu"), absent, strict=True))


def test_doctor_explains_a_torch_npu_that_breaks_torch():
    environment = os.environ | {"PYTHONPATH": str(WHEEL.parent)}
    answer = subprocess.run([sys.executable, "-m", "rlcore", "doctor"], env=environment, capture_output=True, text=True)
    assert answer.returncode == 1 and "Traceback" not in answer.stderr
    assert re.search(r"FAULT +import torch .*torch_npu.*TORCH_DEVICE_BACKEND_AUTOLOAD", answer.stdout)


def test_doctor_compares_each_op_and_flags_a_wrong_one(monkeypatch, capsys):
    load, right = Registry.load, Npu().fused_ops()
    monkeypatch.setattr(Registry, "load", lambda self, *key: NpuOnCpu if "npu" in key else load(self, *key))
    doctor()
    assert re.findall(r"ok +(\w+) +differs from plain torch", capsys.readouterr().out) == list(vars(right))
    wrong = replace(right, rotary=lambda states, cos, sin: right.rotary(states, cos, -sin))
    monkeypatch.setattr(NpuOnCpu, "fused_ops", lambda self: wrong)
    with pytest.raises(rlcore.RunError, match="1 of these checks failed"):
        doctor()
    assert re.findall(r"FAULT +(\w+)", capsys.readouterr().out) == ["rotary"]


def test_only_the_cuda_device_and_its_declared_kernels_name_torch_cuda():
    files = [*ROOT.glob("rlcore/**/*.py"), *ROOT.glob("plugins/*/rlcore_*/**/*.py")]
    sources = {file: file.read_text() for file in files}
    pattern = r"torch\.cuda\b|from torch import .*\bcuda\b|\.cuda\(|(device=|\.to\(|device\()\"cuda"
    naming = {file.name for file, source in sources.items() if re.search(pattern, source)}
    assert naming == {"devices.py", "triton_decoder.py"}
    importers = [
        source for source in sources.values() if re.search(r"import .*triton_decoder|triton_decoder import", source)
    ]
    guarded = r"if supports\(device, DeviceCapability\.TRITON\).*:\n +from rlcore_fsdp\.native\.triton_decoder import"
    assert importers and all(re.search(guarded, source) for source in importers)
