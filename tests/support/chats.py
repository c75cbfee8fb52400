"""Real chat templates with a real tokenizer, and what a supervised row trains under them."""

import functools
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from rlcore.config import DataConfig, ModelConfig
from rlcore.data.demonstrations import load_demonstrations
from rlcore.model import Model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = {
    path.stem: path.read_text() for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
}
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"  # noqa: RUF001


@functools.cache
def model():
    """SmolLM2's tokenizer, with the special tokens of all the templates."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, "".join(TEMPLATES.values())))), special_tokens=True)
    return Model(ModelConfig(SMOLLM2), AutoConfig.from_pretrained(SMOLLM2), tokenizer)


def trained_turns(rows, template, **settings):
    """For each row, the prompt's ids and the trained ids of each turn, in the order of the conversation."""
    data = DataConfig(rows, chat_template=TEMPLATES.get(template, template), **settings)
    found = []
    for group in load_demonstrations("train", data, model()):
        turns = []
        for each in group.episodes[0].trajectories:
            edges = np.flatnonzero(np.diff(each.trained, prepend=False, append=False)).reshape(-1, 2)
            turns += [(each.token_ids[:start].tolist(), each.token_ids[start:end].tolist()) for start, end in edges]
        found.append(turns)
    return found


def text(ids):
    return model().tokenizer.decode(ids)


def served(messages, tools=None, **options):
    """The prompt's text by transformers alone, under the latest template. Empty if the template refuses."""
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, in_parts):
        try:
            found = model().tokenizer.apply_chat_template(
                form, tools, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception:
            continue
        if next(m["content"] for m in messages if m["role"] == "user").strip() in found:
            return found
    return ""
