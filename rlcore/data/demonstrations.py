"""Makes every row an episode whose trained tokens are the assistant's, under any chat template."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, as_messages, decoded, template_options
from rlcore.data.datasets import read_datasets
from rlcore.data.prompts import in_parts, keeps_overlong, row_errors, text_is_chat
from rlcore.episodes import Episode, Group, Message, Prompt, Score, Trajectory
from rlcore.errors import UsageError
from rlcore.model import Model

log = logging.getLogger("rlcore")


@dataclass
class _Text:
    text: str
    targets: list[tuple[int, int]]  # in characters
    rendered: bool = True


def load_demonstrations(split: str, data: DataConfig, model: Model) -> list[Group]:
    if data.max_prompt_length:
        raise UsageError("data.max_prompt_length is for sampled prompts. Limit whole rows with model.max_length.")
    chat, groups = Chat(model.tokenizer, data), []
    endings = [ending for ending in model.tokenizer.convert_ids_to_tokens(sorted(model.end_token_ids)) if ending]
    for dataset in read_datasets(getattr(data, f"{split}_files"), split):
        columns, found = Columns.for_demonstrations(dataset, data), []
        as_chat = text_is_chat(columns, chat)
        for part in in_parts(dataset):
            texts = []
            for origin, row in part:
                with row_errors(origin):
                    texts.append(_texts(row, columns, chat, as_chat, endings))
            flat = [text for each in texts for text in each]
            encoded = iter(chat.encode_with_spans([text.text for text in flat], [text.rendered for text in flat]))
            for (origin, row), each in zip(part, texts, strict=True):
                trajectories = [_trajectory(text, *next(encoded)) for text in each]
                found.append(Group(dataset.prompt(origin, row), [Episode(trajectories, score=Score(1.0))]))
        groups += _fit(found, model.context_length, data, dataset.name)
    return groups


def _texts(row: dict[str, Any], columns: Columns, chat: Chat, as_chat: bool, endings: list[str]) -> list[_Text]:
    content = columns.content(row, chat.data.prompt_template)
    completion, options = columns.completion(row), template_options(row)
    if isinstance(content, str) and isinstance(completion, str) and not (as_chat or options["tools"]):
        end = "" if completion.endswith(tuple(endings)) else chat.tokenizer.eos_token or ""
        texts = [_Text(whole := content + completion + end, [(len(content), len(whole))], rendered=False)]
    else:
        given = chat.with_system_prompt([{"role": "user", "content": content}] if isinstance(content, str) else content)
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        added = [] if completion is None else as_messages(completion, columns.answer or "")
        texts = _conversation(
            list(map(_with_parsed_calls, given + added)), len(given) if added else 0, chat, options, endings
        )
    for text in texts:
        text.text.encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
    return texts


def _conversation(messages: list[Message], first: int, chat: Chat, options: dict, endings: list[str]) -> list[_Text]:
    """Each assistant turn from `first` on, in the context that the template gives it when it is the last.

    That is one text, unless the template rewrites earlier turns, as those do that drop their reasoning.
    """
    texts: list[_Text] = []
    for index in reversed(range(first, len(messages))):
        if messages[index]["role"] != "assistant":
            continue
        history, text = messages[:index], chat.render(messages[: index + 1], **options)
        before = chat.render(history, **options, add_generation_prompt=True) if history else None
        if before is None or not text.startswith(before):
            # The turn then begins where it first differs from another turn in its place.
            other = chat.render([*history, {"role": "assistant", "content": "\0"}], **options)
            before = commonprefix([text, other])  # noqa: RUF071
        # What follows the end token, such as a newline, is never sampled.
        ends = [place + len(ending) for ending in endings if (place := text.rfind(ending, len(before))) >= 0]
        end = max(ends, default=len(text))
        if end == len(before):
            raise ValueError(f"the chat template renders nothing of message {index + 1}")
        host = next((later for later in texts if later.text.startswith(text[:end])), None)
        if host is None:
            texts.append(host := _Text(text, []))
        host.targets.append((len(before), end))
    if not texts:
        raise ValueError("it has no assistant message to train on")
    return texts[::-1]


def _with_parsed_calls(message: Message) -> Message:
    """OpenAI's format has a call's arguments as JSON text, and chat templates expect an object."""
    if not message.get("tool_calls"):
        return message
    calls = json.loads(json.dumps(decoded(message["tool_calls"]), default=str))
    for call in calls:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            function = call.get("function", call)
            function["arguments"] = json.loads(function["arguments"])
    return message | {"tool_calls": calls}


def _trajectory(text: _Text, ids: list[int], spans: np.ndarray) -> Trajectory:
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
