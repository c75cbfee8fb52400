"""Turns text and messages into tokens, alike for every kind of run."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.config import DataConfig
from rlcore.data.messages import as_schema, row_tools
from rlcore.episodes import Ids, Media, Message
from rlcore.errors import UsageError
from rlcore.model.chat.reading import CallParser, ReplyReader
from rlcore.model.chat.template import Template, with_parts
from rlcore.model.chat.tool_format import ToolFormat
from rlcore.model.vision import Vision, takes_media

_BREAK = "\ufdd0"  # a noncharacter, at which text is tokenised apart
_PIECE = 2**18  # characters of a huge text that are tokenised at a time


class Chat:
    def __init__(self, tokenizer: Any, data: DataConfig, vision: Vision | None = None) -> None:
        self.tokenizer, self.data, self.vision = tokenizer, data, vision
        self.takes_media = bool(vision and takes_media(vision.config))
        self._patterns: dict[tuple[int, ...], re.Pattern[str]] = {}
        if data.chat_template:
            tokenizer.chat_template = _template(data.chat_template)  # so the trained model is saved with it
        _flatten_globals(tokenizer.chat_template)
        bos = tokenizer.bos_token_id
        probe = tokenizer("a")["input_ids"], tokenizer("a", add_special_tokens=False)["input_ids"]
        self._bos = [bos] if probe[0][:1] == [bos] != probe[1][:1] else []

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """A row's own system message wins."""
        if self.data.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.data.system_prompt}, *messages]

    def render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        """ValueError if the template refuses the messages."""
        return self.render_all([messages], tools, **options)[0]

    def render_all(self, chats: list[list[Message]], tools: Any = None, **options: Any) -> list[str]:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "These prompts are chats (messages, tools or a system prompt), but the model has no chat "
                "template. Set data.chat_template, or choose an instruction-tuned model."
            )
        try:
            options = self.data.chat_template_kwargs | options
            if self.template.needs_parts:
                chats = list(map(with_parts, chats))
            apply = partial(self.tokenizer.apply_chat_template, tools=tools or None, tokenize=False, **options)
            takes_many = apply.func.__qualname__.startswith("PreTrainedTokenizerBase.")  # a model's own code may not
            texts = apply(chats) if takes_many and len(chats) > 1 else [apply(messages) for messages in chats]
        except Exception as error:
            raise ValueError(f"the chat template fails on it with {type(error).__name__}: {error}") from error
        return list(map(self.vision.spaced, texts)) if self.vision and self.takes_media else texts

    def encode(self, texts: list[str], rendered: list[bool]) -> list[list[int]]:
        pairs = zip(self._encode_quickly(texts) or self._encode(texts), rendered, strict=True)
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

    def expand(self, ids: list[int], media: Sequence[Media]) -> tuple[Ids, tuple[Media, ...], Any]:
        """As Vision.expand, for any model."""
        if self.vision and self.takes_media:
            return self.vision.expand(ids, media)
        return np.array(ids, np.int32), (), slice(None)

    def pattern_of(self, ids: tuple[int, ...]) -> re.Pattern[str]:
        """Matches those of them that are added tokens, and so tokenised whole."""
        if ids not in self._patterns:
            added = [token.content for index, token in self.tokenizer.added_tokens_decoder.items() if index in ids]
            self._patterns[ids] = re.compile("|".join(map(re.escape, sorted(added, key=len)[::-1])) or "(?!)")
        return self._patterns[ids]

    def special_among(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(index for index in ids if index in self._special_ids)

    def escaped(self, message: Message, tokens: re.Pattern[str] | None = None) -> Message:
        """So that `encode_escaped` takes `tokens` in its content for text. By default, those are all special ones."""
        content = message.get("content")
        if isinstance(content, list):
            texts = [isinstance(part, dict) and "text" in part for part in content]
            pairs = zip(content, texts, strict=True)
            return message | {
                "content": [p | {"text": self.escaped_text(p["text"], tokens)} if t else p for p, t in pairs]
            }
        return message | {"content": self.escaped_text(content or "", tokens)}

    def escaped_text(self, text: str, tokens: re.Pattern[str] | None = None) -> str:
        text = text.replace(_BREAK, "").encode(errors="replace").decode()  # tokenizers fail on half a surrogate pair
        return (tokens or self._special).sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)

    def is_escaped(self, text: str) -> bool:
        return _BREAK in text

    def encode_escaped(self, text: str, media: Sequence[Media], is_start: bool = True) -> tuple[Ids, tuple[Media, ...]]:
        """Of what the template has rendered."""
        return self.expand(self.encode_apart(text, is_start), media)[:2]

    def encode_apart(self, text: str, is_start: bool = True) -> list[int]:
        """With escaped tokens as text, and without a BOS. Unless it `is_start`, the text follows other tokens."""
        ids: list[int] = []
        for index, piece in enumerate(text.split(_BREAK)):
            lead, count = ("", 0) if is_start and not index else self._lead
            ids += self._encode([lead + piece])[0][count:]
        return ids

    def window(self, text: str, limit: int) -> tuple[int, int]:
        """Where to cut a huge text, such that well over `limit` tokens stay at the end that truncation keeps.

        A tokenizer needs hundreds of bytes for each character that it is given at once.
        """
        from_end = self.data.truncation == "left"
        kept = 0
        count = 0
        while len(text) - kept > _PIECE and count <= 1.01 * limit:
            start = len(text) - kept - _PIECE if from_end else kept
            count += len(self._encode([text[start : start + _PIECE]])[0])
            kept += _PIECE
        if count <= 1.01 * limit:
            return 0, len(text)
        return (len(text) - kept, len(text)) if from_end else (0, kept)

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.data.chat_template_kwargs)

    @cached_property
    def tool_format(self) -> ToolFormat:
        return ToolFormat(self.template)

    @cached_property
    def reader(self) -> ReplyReader:
        return ReplyReader(self.template)

    def call_parser(self, row: dict[str, Any]) -> CallParser | None:
        """For replies to a row that offers tools."""
        tools = [as_schema(tool) for tool in row_tools(row) or () if isinstance(tool, Mapping)]
        schemas = {tool["function"].get("name"): tool for tool in tools}
        return partial(self.tool_format.parse, schemas=schemas) if schemas else None

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return self.pattern_of(tuple(self._special_ids))

    @cached_property
    def _special_ids(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {index for index, token in added if token.special or index == self.tokenizer.eos_token_id}

    @cached_property
    def _lead(self) -> tuple[str, int]:
        """What to tokenise a text after, and its tokens. Some tokenizers put a space before the start of a text."""
        added = self.tokenizer.added_tokens_decoder.values()
        lead = next((token.content for token in added if token.special and not token.rstrip), "")
        if self.tokenizer.tokenize(lead + "a")[bool(lead)].startswith("▁"):  # and some after a special token too
            lead = "\n"
        return lead, len(self._encode([lead])[0])

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _encode_quickly(self, texts: list[str]) -> list[list[int]] | None:
        """Their common start once, up to a special token, which no other token spans. None if a trial differs."""
        if not (backend := getattr(self.tokenizer, "backend_tokenizer", None)) or len(texts) < 100:
            return None
        cut = max((token.start() for token in self._special.finditer(commonprefix(texts))), default=0)  # noqa: RUF071
        start, *trials = self._encode([texts[0][:cut], *texts[:: len(texts) // 8]])
        rests = backend.encode_batch_fast([text[cut:] for text in texts], add_special_tokens=False)
        encoded = [start + rest.ids for rest in rests]
        return encoded if encoded[:: len(texts) // 8] == trials else None

    def _missing_bos(self, ids: list[int], rendered: bool) -> list[int]:
        """A template writes its own special tokens. Plain text gets the tokenizer's BOS, unless it has it."""
        return [] if rendered or ids[:1] == self._bos else self._bos


def _flatten_globals(template: Any) -> None:
    """Jinja copies them for every chat, and from a ChainMap that takes as long as the rendering."""
    with suppress(Exception):  # only speed depends on it
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(template)
        compiled.globals = dict(compiled.globals)


def _template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(f"data.chat_template is neither Jinja nor a file that can be read: {error}") from None
