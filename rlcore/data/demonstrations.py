"""Makes every row an episode whose trained tokens are the assistant's, under any chat template."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, as_messages, template_options
from rlcore.data.datasets import Dataset, read_datasets
from rlcore.data.media import row_media, whole_media, with_media
from rlcore.data.rows import Kept, in_parts, keeps_overlong, row_errors, text_is_chat
from rlcore.data.turns import Text, assistant_turns
from rlcore.episodes import Episode, Group, Message, Prompt, Score, Trajectory
from rlcore.errors import UsageError
from rlcore.model import Model

log = logging.getLogger("rlcore")

Example = tuple[str | list[Message], Any, float]  # a prompt, its completion if that stands apart, and a reward
Reader = Callable[[dict[str, Any]], list[Example]]  # of a row


def load_demonstrations(split: str, data: DataConfig, model: Model) -> Kept[Group]:
    def open_dataset(dataset: Dataset, chat: Chat) -> tuple[Reader, bool]:
        columns, template = Columns.for_demonstrations(dataset, data), data.prompt_template
        return lambda row: [(columns.content(row, template), columns.completion(row), 1.0)], text_is_chat(columns, chat)

    return load_examples(split, data, model, open_dataset)


def load_examples(
    split: str, data: DataConfig, model: Model, open_dataset: Callable[[Dataset, Chat], tuple[Reader, bool]]
) -> Kept[Group]:
    """A group for each row, with an episode for each example. `open_dataset` also says whether plain text is a chat."""
    if data.max_prompt_length:
        raise UsageError("data.max_prompt_length is for sampled prompts. Limit whole rows with model.max_length.")
    chat, groups = Chat(model.tokenizer, data, model.vision), Kept[Group]()
    endings = [ending for ending in model.tokenizer.convert_ids_to_tokens(sorted(model.end_token_ids)) if ending]
    for dataset in read_datasets(getattr(data, f"{split}_files"), split):
        (read, as_chat), found, flawed = open_dataset(dataset, chat), [], defaultdict(list)
        for part in in_parts(dataset):
            rows = []
            for origin, row in part:
                with row_errors(origin):
                    rows.append([(_texts(p, c, row, origin, chat, as_chat, endings), r) for p, c, r in read(row)])
                for flaw in {flaw for texts, _ in rows[-1] for text in texts for flaw in text.flaws}:
                    flawed[flaw].append(origin)
            flat = [text for examples in rows for texts, _ in examples for text in texts]
            encoded = iter(chat.encode_with_spans([text.text for text in flat], [text.rendered for text in flat]))
            for (origin, row), examples in zip(part, rows, strict=True):
                with row_errors(origin):
                    episodes = [
                        Episode([_trajectory(chat, text, *next(encoded)) for text in texts], score=Score(reward))
                        for texts, reward in examples
                    ]
                found.append(Group(dataset.prompt(origin, row), episodes))
        for flaw, origins in flawed.items():
            where = f"{len(origins)} rows (first {origins[0]})"
            log.warning("In %s the chat template %s. Set data.chat_template to one that does not.", where, flaw)
        groups += (fitting := _fit(found, model.context_length, data, dataset.name))
        groups.dropped += len(found) - len(fitting)
    return groups


def _texts(
    content: str | list[Message],
    completion: Any,
    row: dict[str, Any],
    origin: str,
    chat: Chat,
    as_chat: bool,
    endings: list[str],
) -> list[Text]:
    options, media = template_options(row), row_media(row, chat.vision)
    as_chat = bool(as_chat or options["tools"] or any(media.values()))
    if isinstance(content, str) and isinstance(completion, str) and not as_chat:
        end = "" if completion.endswith(tuple(endings)) else chat.tokenizer.eos_token or ""
        texts = [Text(whole := content + completion + end, [(len(content), len(whole))], rendered=False)]
    else:
        given = chat.with_system_prompt([{"role": "user", "content": content}] if isinstance(content, str) else content)
        if isinstance(completion, str) and given[-1]["role"] == "assistant":
            raise ValueError("its prompt ends in an assistant turn. Move that text into the completion")
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        added = [] if completion is None else as_messages(completion, "the completion")
        messages = with_media(given + added, chat.vision, media, origin)
        texts = assistant_turns(messages, len(given) if added else 0, chat, options, endings)
    for text in texts:
        text.text.encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
    return texts


def _trajectory(chat: Chat, text: Text, ids: list[int], spans: np.ndarray) -> Trajectory:
    expanded, media, sources = chat.expand(ids, text.media)
    trajectory, spans = Trajectory(expanded, media), spans[sources]
    for start, end in text.targets:
        trajectory.trained |= (spans[:, 1] > start) & (spans[:, 0] < end)
    for each in media:
        trajectory.trained[each.start : each.end] = False
    return trajectory


def _fit(groups: list[Group], limit: int, data: DataConfig, name: str) -> list[Group]:
    lengths = [_longest(group) for group in groups]
    prompts: list[Prompt] = [group.prompt for group in groups]
    if not keeps_overlong(prompts, lengths, limit, data, f"rows in {name}", "model.max_length"):
        groups = [group for group, length in zip(groups, lengths, strict=True) if length <= limit]
    idle = []
    for group in groups:
        # Episodes that are compared lose the same tokens on the left, so that their context stays the same.
        shared = _longest(group) if len(group.episodes) > 1 else 0
        for t in (t for episode in group.episodes for t in episode.trajectories):
            start = max((shared or len(t)) - limit, 0) if data.truncation == "left" else 0
            kept, t.media = whole_media(t.media, start, start + limit)
            t.token_ids, t.trained = t.token_ids[kept], t.trained[kept]
            t.trained[:1] = False  # nothing predicts the first token
        if not all(any(t.trained.any() for t in episode.trajectories) for episode in group.episodes):
            idle.append(group.prompt.origin)
            if shared:  # half a pair would teach something else
                group.episodes = []
                continue
        first = group.episodes[0].trajectories[0]
        group.prompt.token_ids = first.token_ids[: first.trained.argmax() or len(first)]
        group.prompt.media = tuple(each for each in first.media if each.end <= len(group.prompt.token_ids))
    if len(idle) == len(groups):
        raise UsageError(f"Truncation leaves {name} no assistant token. Raise model.max_length, or cut on the left.")
    if idle:
        log.warning("Truncation leaves %d rows of %s no assistant token (first %s).", len(idle), name, idle[0])
    return [group for group in groups if group.episodes]


def _longest(group: Group) -> int:
    return max(len(t) for episode in group.episodes for t in episode.trajectories)
