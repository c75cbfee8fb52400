"""Makes every row an episode whose trained tokens are the assistant's, under any chat template."""

import logging
from collections import defaultdict
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, as_messages, template_options
from rlcore.data.datasets import read_datasets
from rlcore.data.prompts import in_parts, keeps_overlong, row_errors, text_is_chat
from rlcore.data.turns import Text, assistant_turns
from rlcore.episodes import Episode, Group, Prompt, Score, Trajectory
from rlcore.errors import UsageError
from rlcore.model import Model

log = logging.getLogger("rlcore")


def load_demonstrations(split: str, data: DataConfig, model: Model) -> list[Group]:
    if data.max_prompt_length:
        raise UsageError("data.max_prompt_length is for sampled prompts. Limit whole rows with model.max_length.")
    chat, groups = Chat(model.tokenizer, data), []
    endings = [ending for ending in model.tokenizer.convert_ids_to_tokens(sorted(model.end_token_ids)) if ending]
    for dataset in read_datasets(getattr(data, f"{split}_files"), split):
        columns, found = Columns.for_demonstrations(dataset, data), []
        as_chat, flawed = text_is_chat(columns, chat), defaultdict(list)
        for part in in_parts(dataset):
            texts = []
            for origin, row in part:
                with row_errors(origin):
                    texts.append(_texts(row, columns, chat, as_chat, endings))
                for flaw in {flaw for text in texts[-1] for flaw in text.flaws}:
                    flawed[flaw].append(origin)
            flat = [text for each in texts for text in each]
            encoded = iter(chat.encode_with_spans([text.text for text in flat], [text.rendered for text in flat]))
            for (origin, row), each in zip(part, texts, strict=True):
                trajectories = [_trajectory(text, *next(encoded)) for text in each]
                found.append(Group(dataset.prompt(origin, row), [Episode(trajectories, score=Score(1.0))]))
        for flaw, origins in flawed.items():
            where = f"{len(origins)} rows (first {origins[0]})"
            log.warning("In %s the chat template %s. Set data.chat_template to one that does not.", where, flaw)
        groups += _fit(found, model.context_length, data, dataset.name)
    return groups


def _texts(row: dict[str, Any], columns: Columns, chat: Chat, as_chat: bool, endings: list[str]) -> list[Text]:
    content = columns.content(row, chat.data.prompt_template)
    completion, options = columns.completion(row), template_options(row)
    if isinstance(content, str) and isinstance(completion, str) and not (as_chat or options["tools"]):
        end = "" if completion.endswith(tuple(endings)) else chat.tokenizer.eos_token or ""
        texts = [Text(whole := content + completion + end, [(len(content), len(whole))], rendered=False)]
    else:
        given = chat.with_system_prompt([{"role": "user", "content": content}] if isinstance(content, str) else content)
        if isinstance(completion, str) and given[-1]["role"] == "assistant":
            raise ValueError("its prompt ends in an assistant turn. Move that text into the completion")
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        added = [] if completion is None else as_messages(completion, columns.answer or "")
        texts = assistant_turns(given + added, len(given) if added else 0, chat, options, endings)
    for text in texts:
        text.text.encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
    return texts


def _trajectory(text: Text, ids: list[int], spans: np.ndarray) -> Trajectory:
    trajectory = Trajectory(ids)
    for start, end in text.targets:
        trajectory.trained |= (spans[:, 1] > start) & (spans[:, 0] < end)
    return trajectory


def _fit(groups: list[Group], limit: int, data: DataConfig, name: str) -> list[Group]:
    lengths = [max(map(len, group.episodes[0].trajectories)) for group in groups]
    prompts: list[Prompt] = [group.prompt for group in groups]
    if not keeps_overlong(prompts, lengths, limit, data, f"rows in {name}", "model.max_length"):
        groups = [group for group, length in zip(groups, lengths, strict=True) if length <= limit]
    kept, idle = slice(-limit, None) if data.truncation == "left" else slice(limit), []
    for group in groups:
        trajectories = group.episodes[0].trajectories
        for t in trajectories:
            t.token_ids, t.trained = t.token_ids[kept], t.trained[kept]
            t.trained[:1] = False  # nothing predicts the first token
        first = trajectories[0]
        group.prompt.token_ids = first.token_ids[: first.trained.argmax() or len(first)]
        if not any(t.trained.any() for t in trajectories):
            idle.append(group.prompt.origin)
    if len(idle) == len(groups):
        raise UsageError(f"Truncation leaves {name} no assistant token. Raise model.max_length, or cut on the left.")
    if idle:
        log.warning("Truncation leaves %d rows of %s no assistant token (first %s).", len(idle), name, idle[0])
    return groups
