"""Real vLLM and real SGLang on a CPU, each in the environment that `make test-backends` builds for it."""

import os
from pathlib import Path

from rlcore_sglang.rollout import SglangRollout
from rlcore_vllm.rollout import VllmRollout

ENGINES = {"vllm": VllmRollout, "sglang": SglangRollout}
OPTIONS = {
    "vllm": {
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**25,
        "block_size": 32,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 1024,
    },
    "sglang": {
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "lora_backend": "torch_native",
        "grammar_backend": "none",
        "max_total_tokens": 8192,
        "disable_overlap_schedule": True,
        "sleep_on_idle": True,
    },
}
# vLLM's attention takes no head of fewer than 32 values.
MODELS = {"qwen3": {}, "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 64}}
# SGLang refuses the rest of Qwen3.5's adapters, which are on its linear attention.
ATTENTION_AND_MLP = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def python_of(engine):
    python = Path(__file__).parents[2] / ".venv" / engine / "bin/python"
    assert python.exists(), f"{python} is missing: run `make test-backends`"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or else each server would compile all that it imports
    return str(python)


def rollout_of(engine, **options):
    return ENGINES[engine](**{"python": python_of(engine), "options": OPTIONS[engine]} | options)


def settings_of(engine):
    return {"rollout": engine, "rollout.python": python_of(engine), "rollout.options": OPTIONS[engine]}
