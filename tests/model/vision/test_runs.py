import numpy as np
import pytest
import torch
from peft import PeftModel
from pictures import VisionOracle, clip, picture
from runs import lines, outcome, weights
from transformers import AutoProcessor

import rlcore
from rlcore.checkpoints.exporting import export
from rlcore.testing.runtime import odd_ids

ROWS = [
    {"question": "<image>Which?", "images": [picture(0)], "answer": "a"},
    {"question": "No picture.", "answer": "b"},
    {"question": "<video> and <image>?", "videos": [clip(1)], "images": [picture(1, 40, 16)], "answer": "c"},
]


@pytest.fixture
def settings(tiny, tmp_path):
    data = {"data.train_files": ROWS, "data.train_batch_size": 3, "model.path": str(tiny())}
    trainer = {"trainer.total_steps": 2, "trainer.save_freq": 0, "trainer.output_dir": tmp_path / "run"}
    return data | trainer | {"optim.lr": 1e-3}


@pytest.fixture
def sampled(settings):
    return settings | {"reward.function": odd_ids, "rollout.n": 3, "rollout.max_new_tokens": 4}


def changed(folder, base):
    after, before = weights(folder), weights(base)
    assert sorted(after) == sorted(before)
    return {name for name in before if after[name] != before[name]}


def test_resumed_run_with_a_reference_equals_a_whole_one_and_its_model_loads(sampled, tiny, tmp_path):
    sampled |= {"algorithm.kl_coef": 0.1}
    metrics = rlcore.run("grpo", sampled).metrics
    assert max(line["logprob_gap/mean"] for line in metrics) < 1e-4
    for stop in ({"trainer.stop_after_step": 1}, {}):
        rlcore.run("grpo", sampled | stop | {"trainer.output_dir": tmp_path / "resumed"})
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")
    assert changed(tmp_path / "run/model", tiny()) == set(weights(tiny()))
    assert VisionOracle(tmp_path / "run/model").prompts()  # by transformers, with the saved processor


def test_supervised_loss_is_transformers_own_and_a_frozen_encoder_stays(settings, tiny, tmp_path):
    folder, size = tiny("idefics3"), {"do_image_splitting": False}
    model = {"model.path": str(folder), "model.freeze_vision": True, "model.processor_kwargs": size}
    first, _ = rlcore.run("sft", settings | model | {"data.train_files": ROWS[:2], "data.train_batch_size": 2}).metrics
    oracle, losses = VisionOracle(folder, **size), []
    for parts, answer in (([picture(0), "Which?"], "a"), (["No picture."], "b")):
        prompt = oracle.prompt(parts)
        trajectory = rlcore.Trajectory(prompt.token_ids, prompt.media)
        trajectory.add_tokens([*oracle.ours.tokenizer.encode(answer), 1], trained=True)
        losses += (-oracle.logprobs(trajectory)).tolist()
    assert first["loss"] == pytest.approx(np.mean(losses), 1e-5)
    assert changed(tmp_path / "run/model", folder) == {n for n in weights(folder) if "text_model" in n or "head" in n}
    assert not AutoProcessor.from_pretrained(tmp_path / "run/model").image_processor.do_image_splitting


def test_adapters_are_on_language_layers_and_merge(sampled, tiny, tmp_path):
    metrics = rlcore.run("grpo", sampled | {"model.lora_rank": 4, "algorithm.kl_coef": 0.1}).metrics
    assert metrics[-1]["logprob_gap/mean"] < 1e-4
    merged = export(tmp_path / "run", tmp_path / "merged", merge=True)
    assert changed(merged, tiny()) == {n for n in weights(tiny()) if n.startswith("model.") and "proj.weight" in n}
    adapted = PeftModel.from_pretrained(VisionOracle(tiny()).model, tmp_path / "run/model").merge_and_unload()
    torch.testing.assert_close(adapted.state_dict(), VisionOracle(merged).model.state_dict())


def test_ppo_trains_a_critic_that_sees(sampled, tiny, tmp_path):
    model = {"model.path": str(tiny("qwen3_vl")), "trainer.save_freq": 2, "algorithm.mini_batch_size": 3}
    metrics = rlcore.run("ppo", sampled | model).metrics
    assert metrics[-1]["logprob_gap/mean"] < 1e-4
    critic, base = weights(export(tmp_path / "run", tmp_path / "critic", role="critic")), weights(tiny("qwen3_vl"))
    assert np.any(critic["score.weight"])
    assert critic["model.visual.patch_embed.proj.weight"] != base["model.visual.patch_embed.proj.weight"]


def test_geometry3k_on_rows_of_its_form(settings, tmp_path):
    import datasets

    rows = {"images": [[picture(seed)] for seed in range(3)], "problem": ["<image>Find x."] * 3, "answer": ["3"] * 3}
    datasets.Dataset.from_dict(rows).cast_column("images", datasets.List(datasets.Image())).to_parquet(
        file := str(tmp_path / "rows.parquet")
    )
    small = {"data.train_files": file, "data.val_files": file, "rollout.n": 2, "rollout.max_new_tokens": 2}
    metrics = rlcore.run("geometry3k", settings | small | {"trainer.total_steps": 1}).metrics
    assert metrics[-1]["val/count"] == 3
    assert metrics[-1]["logprob_gap/mean"] < 1e-4
    sample = lines(tmp_path / "run/samples/train_1.jsonl")[0]
    assert "Find x." in sample["prompt"]
    assert "<image>" not in sample["prompt"]


@pytest.mark.learn
def test_smolvlm_learns_the_picture_task(tmp_path):
    first, *_, last = rlcore.run("pictures", {"trainer.output_dir": tmp_path}).metrics
    assert last["val/reward/mean"] - first["val/reward/mean"] >= 0.2
