"""What `check` and `run` say of a model before it trains, and the token on which it stops."""

import json

import pytest
import torch
from families import FAMILIES, PADDED
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlcore
from rlcore.cli.checking import check
from rlcore.testing import tiny_model

ROWS = [{"question": f"What is {number} + 1?", "answer": "7"} for number in range(4)]
CHAT_ML = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def sft(model, **more):
    settings = {"model.path": model, "data.train_files": ROWS, "data.train_batch_size": 4, "trainer.total_steps": 1}
    return settings | {"trainer.output_dir": model.parent / "run", "trainer.save_freq": 0} | more


@pytest.fixture
def base(tmp_path):
    """Its template ends a turn with a token that none of its configs names. 14 more tokens are unused."""
    folder = tiny_model(tmp_path / "base", vocab_size=273)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|im_end|>", *(f"<unused{index}>" for index in range(14))], special_tokens=True)
    tokenizer.chat_template = CHAT_ML
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("architecture", "path"),
    [("qwen3_5_text", "the fast path"), ("gemma4_text", "the fast path"), ("glm_moe_dsa", "the padded path, because")],
)
def test_check_says_which_path_a_model_takes(tmp_path, capsys, architecture, path):
    check("sft", sft(tiny_model(tmp_path / "base", architecture, **(FAMILIES | PADDED)[architecture])))
    assert f"takes {path}" in capsys.readouterr().out


@pytest.mark.parametrize("command", [check, rlcore.run])
def test_model_that_sees_later_tokens_is_refused(tmp_path, command):
    with pytest.raises(rlcore.UsageError, match="depends on later tokens"):
        command("sft", sft(tiny_model(tmp_path / "base", "bert", intermediate_size=64)))


def test_model_that_sees_later_tokens_only_in_long_sequences_needs_a_limit(tmp_path):
    settings = sft(tiny_model(tmp_path / "base", "doge", keep_window_size=64, intermediate_size=64))
    with pytest.raises(rlcore.UsageError, match="max_length is 64 or less"):
        check("sft", settings)
    check("sft", settings | {"model.max_length": 64})


def test_sequence_classifier_is_refused_as_a_policy(base):
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(base)
    pairs = [{"prompt": "Well?", "chosen": "Yes.", "rejected": "No."}] * 4
    with pytest.raises(rlcore.UsageError, match="LlamaForSequenceClassification, which predicts no tokens"):
        rlcore.run("dpo", sft(base) | {"data.train_files": pairs})


def test_saved_model_and_sampling_stop_on_the_token_that_was_taught(base, tmp_path):
    saved = rlcore.run("sft", sft(base) | {"optim.lr": 0.01, "trainer.total_steps": 25}).output_dir / "model"
    tokenizer = AutoTokenizer.from_pretrained(saved)
    chat = [{"role": "user", "content": ROWS[0]["question"]}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = AutoModelForCausalLM.from_pretrained(saved).generate(**inputs, max_new_tokens=20)[0]
    assert tokenizer.decode(reply[inputs["input_ids"].shape[1] :]) == "7<|im_end|>"

    (saved / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    sampling = {"reward.function": "exact", "rollout.temperature": 0.1, "trainer.output_dir": tmp_path / "rl"}
    (metrics,) = rlcore.run("grpo", sft(saved) | sampling | {"rollout.max_new_tokens": 20}).metrics
    assert metrics["tokens/generated"] == 2 * metrics["episodes/count"]


def test_lora_is_refused_where_the_end_token_has_the_output_row_of_unused_ones(base):
    check("sft", lora := sft(base, **{"model.lora_rank": 4}))
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][258:] = weights["model.embed_tokens.weight"][258] + 1e-4 * torch.randn(15, 64)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(rlcore.UsageError, match=r"<\|im_end\|> has the same output row as 14 other.*lora_rank=0"):
        rlcore.run("sft", lora)
    check("sft", sft(base))
    check("grpo", lora | {"reward.function": "exact"})  # a sample can still stop on the base's own end token
