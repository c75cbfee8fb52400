"""Makes every row a prompt of tokens, so that a bad or overlong one shows before the first step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, template_options
from rlcore.data.datasets import Dataset, read_datasets
from rlcore.episodes import Prompt
from rlcore.errors import UsageError
from rlcore.model import Model

log = logging.getLogger("rlcore")

_ROWS_AT_A_TIME = 4096  # tokenised together, in parallel


def load_prompts(split: str, data: DataConfig, model: Model) -> list[Prompt]:
    chat, prompts = Chat(model.tokenizer, data), []
    limit = min(data.max_prompt_length or model.context_length, model.context_length - 1)
    kept = slice(-limit, None) if data.truncation == "left" else slice(limit)
    for dataset in read_datasets(getattr(data, f"{split}_files"), split):
        found = _prompts(dataset, chat)
        lengths = [len(prompt.token_ids) for prompt in found]
        if not keeps_overlong(found, lengths, limit, data, f"prompts in {dataset.name}", "data.max_prompt_length"):
            found = [prompt for prompt in found if len(prompt.token_ids) <= limit]
        for prompt in found:
            prompt.token_ids = prompt.token_ids[kept]
        prompts += found
    return prompts


def in_parts(dataset: Dataset) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    located = list(zip(dataset.origins, dataset.rows, strict=True))
    return (located[start : start + _ROWS_AT_A_TIME] for start in range(0, len(located), _ROWS_AT_A_TIME))


@contextmanager
def row_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{origin}: {error}. Correct or remove the row.") from None


def text_is_chat(columns: Columns, chat: Chat) -> bool:
    data = chat.data
    asks_for_chat = data.system_prompt is not None or bool(data.chat_template or data.chat_template_kwargs)
    if data.prompt_format == "plain" and asks_for_chat:
        raise UsageError("data.prompt_format=plain leaves no place for a system prompt or a chat template. Unset one.")
    if data.prompt_format != "auto":
        return data.prompt_format == "chat"
    # In TRL's formats, text under "prompt" is there to be continued. A question is there to be asked.
    return asks_for_chat or (bool(chat.tokenizer.chat_template) and columns.prompt.lower() != "prompt")


def keeps_overlong(
    prompts: list[Prompt], lengths: list[int], limit: int, data: DataConfig, what: str, key: str
) -> bool:
    """Reports the rows above `limit`, or refuses them. Returns whether they are truncated, not dropped."""
    if overlong := [index for index, length in enumerate(lengths) if length > limit]:
        first = f"first {prompts[overlong[0]].origin}, with {lengths[overlong[0]]}"
        found = f"{len(overlong)} of {len(prompts)} {what} exceed {limit} tokens ({first})"
        if data.truncation == "error" or (data.truncation == "drop" and len(overlong) == len(prompts)):
            raise UsageError(f"{found}. Raise {key}, or change data.truncation (drop, left, right).")
        log.warning("%s, and are %s.", found, "dropped" if data.truncation == "drop" else "truncated")
    return data.truncation != "drop"


def _prompts(dataset: Dataset, chat: Chat) -> list[Prompt]:
    columns, prompts = Columns.for_prompts(dataset, chat.data), []
    as_chat = text_is_chat(columns, chat)
    for part in in_parts(dataset):
        made = [dataset.prompt(origin, row) for origin, row in part]
        texts = [_render(prompt, columns, chat, as_chat) for prompt in made]
        for prompt, ids in zip(made, chat.encode(texts, [p.messages is not None for p in made]), strict=True):
            if not ids:
                raise UsageError(f"{prompt.origin}: the prompt has no tokens. Correct or remove the row.")
            prompt.token_ids = np.array(ids, np.int32)
        prompts += made
    if prompts[0].messages is None and chat.tokenizer.chat_template and chat.data.prompt_format == "auto":
        log.warning(
            "%s: text in a column named prompt goes to the model as it is, without its chat template. Set "
            "data.prompt_format=chat to send it as a user's message, or plain to confirm this.",
            dataset.name,
        )
    return prompts


def _render(prompt: Prompt, columns: Columns, chat: Chat, as_chat: bool) -> str:
    """Fills in all of the prompt but its tokens, and returns its text."""
    row = prompt.row
    with row_errors(prompt.origin):
        prompt.content, prompt.answer = content, _ = columns.read(row, chat.data.prompt_template)
        options = template_options(row)
        if isinstance(content, str) and not (as_chat or options["tools"]):
            text = content
        else:
            turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
            prompt.messages = chat.with_system_prompt(turns)
            ending = "continue_final_message" if turns[-1]["role"] == "assistant" else "add_generation_prompt"
            text = chat.render(prompt.messages, **options | {ending: True})
        text.encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
        return text
