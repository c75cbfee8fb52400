"""Makes every row a prompt of tokens, so that a bad or overlong one shows before the first step."""

import logging
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, decoded
from rlcore.data.datasets import Dataset, read_datasets
from rlcore.episodes import Prompt
from rlcore.errors import UsageError
from rlcore.model import Model

log = logging.getLogger("rlcore")

_ROWS_AT_A_TIME = 4096  # tokenised together, in parallel
_NO_TOKENS = np.zeros(0, np.int32)


def load_prompts(split: str, data: DataConfig, model: Model) -> list[Prompt]:
    chat = Chat(model.tokenizer, data)
    limit = min(data.max_prompt_length or model.context_length, model.context_length - 1)
    datasets = read_datasets(getattr(data, f"{split}_files"), split)
    return [prompt for dataset in datasets for prompt in _fit(_prompts(dataset, chat), limit, data, dataset.name)]


def _prompts(dataset: Dataset, chat: Chat) -> list[Prompt]:
    columns = Columns.find(dataset, chat.data)
    text_is_chat = _text_is_chat(columns, chat)
    prompts = []
    for start in range(0, len(dataset.rows), _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        located = zip(dataset.origins[part], dataset.rows[part], strict=True)
        made = [_prompt(origin, row, dataset.name, columns, chat, text_is_chat) for origin, row in located]
        encoded = chat.encode([text for _, text in made], [prompt.messages is not None for prompt, _ in made])
        for (prompt, _), ids in zip(made, encoded, strict=True):
            if not ids:
                raise UsageError(f"{prompt.origin}: the prompt has no tokens. Correct or remove the row.")
            prompt.token_ids = np.array(ids, np.int32)
            prompts.append(prompt)
    if prompts[0].messages is None and chat.tokenizer.chat_template and chat.data.prompt_format == "auto":
        log.warning(
            "%s: text in a column named prompt goes to the model as it is, without its chat template. Set "
            "data.prompt_format=chat to send it as a user's message, or plain to confirm this.",
            dataset.name,
        )
    return prompts


def _text_is_chat(columns: Columns, chat: Chat) -> bool:
    data = chat.data
    asks_for_chat = data.system_prompt is not None or bool(data.chat_template or data.chat_template_kwargs)
    if data.prompt_format == "plain" and asks_for_chat:
        raise UsageError("data.prompt_format=plain leaves no place for a system prompt or a chat template. Unset one.")
    if data.prompt_format != "auto":
        return data.prompt_format == "chat"
    # In TRL's formats, text under "prompt" is there to be continued. A question is there to be asked.
    return asks_for_chat or (bool(chat.tokenizer.chat_template) and columns.prompt.lower() != "prompt")


def _prompt(
    origin: str, row: dict[str, Any], source: str, columns: Columns, chat: Chat, text_is_chat: bool
) -> tuple[Prompt, str]:
    """A prompt without its tokens yet, and its text."""
    try:
        content, answer = columns.read(row, chat.data.prompt_template)
        prompt = Prompt(_NO_TOKENS, row, origin, content, None, answer, str(row.get("data_source") or source))
        tools = decoded(row.get("tools"))
        if isinstance(content, str) and not (text_is_chat or tools):
            text = content
        else:
            turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
            prompt.messages = chat.with_system_prompt(turns)
            ending = "continue_final_message" if turns[-1]["role"] == "assistant" else "add_generation_prompt"
            text = chat.render(prompt.messages, tools, **(row.get("chat_template_kwargs") or {}) | {ending: True})
        text.encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
        return prompt, text
    except ValueError as error:
        raise UsageError(f"{origin}: {error}. Correct or remove the row.") from None


def _fit(prompts: list[Prompt], limit: int, data: DataConfig, name: str) -> list[Prompt]:
    overlong = [prompt for prompt in prompts if len(prompt.token_ids) > limit]
    if not overlong:
        return prompts
    first = overlong[0]
    count = f"{len(overlong)} of {len(prompts)} prompts in {name} exceed {limit} tokens"
    found = f"{count} (first {first.origin}, with {len(first.token_ids)})"
    if data.truncation == "error" or (data.truncation == "drop" and len(overlong) == len(prompts)):
        raise UsageError(f"{found}. Raise data.max_prompt_length, or change data.truncation (drop, left, right).")
    log.warning("%s, and are %s.", found, "dropped" if data.truncation == "drop" else "truncated")
    if data.truncation == "drop":
        return [prompt for prompt in prompts if len(prompt.token_ids) <= limit]
    for prompt in overlong:
        prompt.token_ids = prompt.token_ids[-limit:] if data.truncation == "left" else prompt.token_ids[:limit]
    return prompts
