"""The TRL side of from_scratch.py: MODEL OUT. Its weights are fp32, since bf16 would round small updates away."""

import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import trl
from datasets import Dataset
from from_scratch import DIGITS, LR, PROMPTS, SAMPLES, STEPS, correct, rows
from trl_timing import Timer, fast_settings

model, out = sys.argv[1:]
timer = Timer(Path(out))


def reward(**given: Any) -> list[float]:
    rewards = correct(**given)
    timer.metrics = {"reward/mean": fmean(rewards)}
    return rewards


config = trl.GRPOConfig(
    **fast_settings(Path(out)) | {"model_init_kwargs": {"dtype": torch.float32}},
    beta=0.0,
    learning_rate=LR,
    lr_scheduler_type="constant",
    num_train_epochs=1,
    num_generations=SAMPLES,
    max_completion_length=DIGITS + 1,
    per_device_train_batch_size=PROMPTS * SAMPLES,
)
trl.GRPOTrainer(model, reward, config, Dataset.from_list(rows(STEPS * PROMPTS, 0, "answer")), callbacks=[timer]).train()
