"""The TRL side of sft_speed.py: MODEL DATA OUT."""

import json
import sys
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from sft_speed import LONGEST
from trl_timing import Timer, fast_settings

# Without flash-attn, TRL's attention grows with the square of a micro-batch's tokens, so small ones are fastest.
PACKS, PACKS_PER_STEP = int(__import__("os").environ.get("PACKS", 2)), 32

model, data, out = sys.argv[1:]
timer = Timer(Path(out))


class Counting(trl.SFTTrainer):
    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        timer.metrics = {"tokens/total": sum(batch["input_ids"].numel() for batch in batches)}
        return batches, count


config = trl.SFTConfig(
    **fast_settings(Path(out)),
    packing=True,
    max_length=LONGEST,
    num_train_epochs=1,
    per_device_train_batch_size=PACKS,
    gradient_accumulation_steps=PACKS_PER_STEP // PACKS,
)
rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
Counting(model=model, args=config, train_dataset=rows, callbacks=[timer]).train()
