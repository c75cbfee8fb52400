"""Turns text and messages into tokens, alike for every kind of run."""

from pathlib import Path
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.episodes import Message
from rlcore.errors import UsageError


class Chat:
    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self.tokenizer, self.data = tokenizer, data
        if data.chat_template:
            tokenizer.chat_template = _template(data.chat_template)  # so the trained model is saved with it
        bos = tokenizer.bos_token_id
        probe = tokenizer("a")["input_ids"], tokenizer("a", add_special_tokens=False)["input_ids"]
        self._bos = [bos] if probe[0][:1] == [bos] != probe[1][:1] else []

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """A row's own system message wins."""
        if self.data.system_prompt is None or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.data.system_prompt}, *messages]

    def render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        """ValueError if the template refuses the messages."""
        if not self.tokenizer.chat_template:
            raise UsageError(
                "These prompts are chats (messages, tools or a system prompt), but the model has no chat "
                "template. Set data.chat_template, or choose an instruction-tuned model."
            )
        try:
            options = self.data.chat_template_kwargs | options
            return self.tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
        except Exception as error:
            raise ValueError(f"the chat template fails on it with {type(error).__name__}: {error}") from error

    def encode(self, texts: list[str], rendered: list[bool]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        pairs = zip(encoded["input_ids"], rendered, strict=True)
        return [self._missing_bos(ids, is_chat) + ids for ids, is_chat in pairs]

    def encode_with_spans(self, texts: list[str], rendered: list[bool]) -> list[tuple[list[int], np.ndarray]]:
        """Also each token's first character and the one after its last, as [tokens, 2]."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise UsageError("Supervised training needs a tokenizer with a tokenizer.json. Convert the model's to one.")
        results = []
        for ids, spans, is_chat in zip(encoded["input_ids"], encoded["offset_mapping"], rendered, strict=True):
            bos = self._missing_bos(ids, is_chat)
            results.append((bos + ids, np.array([(0, 0)] * len(bos) + spans).reshape(-1, 2)))
        return results

    def _missing_bos(self, ids: list[int], rendered: bool) -> list[int]:
        """A template writes its own special tokens. Plain text gets the tokenizer's BOS, unless it has it."""
        return [] if rendered or ids[:1] == self._bos else self._bos


def _template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"data.chat_template is neither Jinja nor a file that can be read: {error}") from None
