"""What one model goes through. transformers, peft and safetensors are the oracles."""

import contextlib
import io
import math
import re

import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny_types import load, logits_of

import rlcore
from rlcore.checkpoints.exporting import export
from rlcore.cli.checking import check
from rlcore.data.episode_files import read_episodes
from rlcore.errors import UsageError

TOLERANCE = 1e-3
# They differ in length, and each is longer than a tiny model's window.
QUESTIONS = ["What is 1 + 1?", "Add 20 and 22, and say the sum.", "How many legs do three cats and a hen have?"]
PROBE = range(2, 39)
LORA = {"model.lora_rank": 8, "optim.lr": 0.02}


def refusal(model, folder, extra=None):
    """Runs `check`. Returns its reason to refuse, or None, and what it printed."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            check("grpo", _settings(model, folder) | (extra or {}))
    except UsageError as error:
        message = str(error).replace(str(model), "the model").replace(str(folder), "the run")
        return re.split(r"(?<=\.)\s|\n", message.strip())[0].removesuffix("."), printed.getvalue()
    return None, printed.getvalue()


def path_in(printed):
    """Returns "fast", "padded" or "unknown", and the reason for padding."""
    found = re.search(r"takes the (fast|padded) path(?:, because (.*?)\.?$)?", printed, re.MULTILINE)
    return (found[1], found[2] or "") if found else ("unknown", "")


def train(model, folder, extra):
    result = rlcore.run("grpo", _settings(model, folder) | extra)
    (metrics,) = (line for line in result.metrics if line["step"] == 1)
    assert metrics["logprob_gap/max"] < TOLERANCE, f"logprob_gap/max is {metrics['logprob_gap/max']:.3g}"
    assert 0 < metrics["grad_norm"] < math.inf, f"grad_norm is {metrics['grad_norm']}"


def compare_episodes(model, folder):
    oracle = load(model)
    groups = read_episodes(folder / "episodes/step_1.parquet", 1)
    assert len(groups) == len(QUESTIONS), f"{len(groups)} groups were saved"
    for trajectory in (each for group in groups for episode in group.episodes for each in episode.trajectories):
        ids = torch.tensor(trajectory.token_ids, dtype=torch.long)
        logprobs = logits_of(oracle, ids[:-1]).log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
        gap = _gap(logprobs[torch.tensor(trajectory.trained[1:])], torch.tensor(trajectory.logprobs))
        assert gap < TOLERANCE, f"sampled log-probabilities differ from transformers' by {gap:.3g}"


def compare_saved(model, saved):
    """At a rate of 0, `saved` must be `model` again."""
    before, after = _tensors(model), _tensors(saved)
    _compare_layout(model, saved)
    for name, tensor in before.items():
        assert (after[name].dtype, after[name].shape) == (tensor.dtype, tensor.shape), f"{name} has another type"
        assert _bits(after[name]).equal(_bits(tensor)), f"{name} has changed"
    # Equal tensors do not show a damaged config. A model that passed `check` takes text alone.
    gap = _gap(logits_of(load(saved, like=model), PROBE), logits_of(load(model), PROBE))
    assert gap < TOLERANCE, f"the reloaded model's logits differ by {gap:.3g}"


def compare_export(model, folder):
    compare_saved(model, export(folder / "checkpoints/step_1", folder / "exported"))


def adapted_logits(model, folder):
    """Returns peft's logits, and how far they are from the base's."""
    base = load(model)
    before = logits_of(base, PROBE)
    after = logits_of(PeftModel.from_pretrained(base, folder / "model").eval(), PROBE)
    effect = _gap(after, before)
    assert effect > TOLERANCE, f"the adapter moves the logits by {effect:.3g} under peft"
    return after, effect


def compare_merge(model, folder, expected, effect):
    merged = export(folder, folder / "merged", merge=True)
    _compare_layout(model, merged)
    gap = _gap(logits_of(load(merged, like=model), PROBE), expected)
    assert gap < min(TOLERANCE, effect / 10), f"the merged model's logits differ from peft's by {gap:.3g}"


def _settings(model, folder):
    return {
        "model.path": str(model),
        "model.dtype": "float32",
        "data.train_files": [{"question": question, "answer": 0} for question in QUESTIONS],
        "data.train_batch_size": len(QUESTIONS),
        "reward.function": _checksum,
        "rollout.n": 2,
        "rollout.max_new_tokens": 10,
        "optim.lr": 0.0,
        "trainer.total_steps": 1,
        "trainer.save_freq": 1,
        "trainer.save_episodes": True,
        "trainer.output_dir": str(folder),
    }


def _checksum(completion_ids):
    """Different completions all but never tie, so every group has an advantage."""
    return [sum(place * token for place, token in enumerate(ids, 1)) % 1009 / 1009 for ids in completion_ids]


def _compare_layout(model, saved):
    before, after = _tensors(model).keys(), _tensors(saved).keys()
    assert not before - after, f"{len(before - after)} tensors are lost, such as {min(before - after)}"
    assert not after - before, f"{len(after - before)} tensors are new, such as {min(after - before)}"
    lost = [
        file.name for file in model.iterdir() if "safetensors" not in file.name and not (saved / file.name).exists()
    ]
    assert not lost, f"files are lost: {', '.join(lost)}"


def _tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def _bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def _gap(ours, theirs):
    """Equal infinities, as of a masked token, are no gap."""
    return torch.where(ours == theirs, 0, ours - theirs).abs().max().item()
