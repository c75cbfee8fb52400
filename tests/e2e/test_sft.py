import json

import pytest
import scenarios
import torch
from runs import lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlcore


def transformers_loss(folder, rows):
    """The tiny tokenizer has a token a byte, so the labels can be put together by hand."""
    tokenizer, labels, inputs = AutoTokenizer.from_pretrained(folder), [], []
    for row in rows:
        inputs.append([0])
        labels.append([-100])
        for message in row["messages"]:
            for text, trained in ((f"{message['role']}: ", 0), (f"{message['content']}</s>", 1), ("\n", 0)):
                inputs[-1] += (ids := tokenizer.encode(text, add_special_tokens=False))
                labels[-1] += ids if trained and message["role"] == "assistant" else [-100] * len(ids)
    inputs, labels = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, pad)
        for rows, pad in ((inputs, 1), (labels, -100))
    )
    return AutoModelForCausalLM.from_pretrained(folder)(inputs, labels=labels).loss.item()


def test_losses_equal_transformers_own_and_validation_follows_each_epoch(tmp_path):
    settings = scenarios.sft(tmp_path) | {
        "trainer.total_steps": None,
        "trainer.total_epochs": 3,
        "sampler": "sequential",
    }
    settings |= {
        "data.val_files": settings["data.train_files"],
        "optim.lr": 1e-2,
        "engine.max_tokens_per_micro_batch": 200,
    }
    rows, result = lines(tmp_path / "rows.jsonl"), rlcore.run("sft", settings | {"optim.lr_warmup_steps_ratio": 0.3})
    assert result.metrics[1]["loss"] == pytest.approx(transformers_loss(tmp_path / "base", rows[:3]), 1e-5)
    assert [line["lr"] for line in result.metrics[1:3]] == [5e-3, 1e-2]
    validated = {line["step"]: line["val/loss"] for line in result.metrics if line.get("val/count") == 7}
    assert list(validated) == [0, 3, 5, 7]
    assert validated[0] == pytest.approx(transformers_loss(tmp_path / "base", rows), 1e-5)
    assert validated[7] == pytest.approx(transformers_loss(result.model_path, rows), 1e-5)
    assert validated[7] < validated[0] - 1
    assert (
        rlcore.evaluate("sft", settings | {"trainer.output_dir": tmp_path / "eval"}).metrics[0]["val/loss"]
        == validated[0]
    )


def test_utilisation_and_a_trace_with_the_loops_phases(settings):
    result = rlcore.run("grpo", settings | {"trainer.profile_steps": [2], "device": "cpu", "device.peak_tflops": 0.1})
    line = result.metrics[1]
    assert line["perf/mfu"] == pytest.approx(line["perf/flops"] / line["time/train"] / 1e11)
    events = json.loads((result.output_dir / "traces/step_2_policy_0.json").read_text())["traceEvents"]
    assert {"rlcore/generate", "rlcore/train", "aten::_fused_adamw_", "rlcore_fsdp::paged_attention"} <= {
        e["name"] for e in events
    }
