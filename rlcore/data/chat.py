"""Renders and tokenises text and messages, in the same way for every kind of run."""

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

_BREAK = "\ufdd0"  # Text is tokenised in separate pieces on each side of this noncharacter.
_PIECE = 2**18  # This many characters of a huge text are tokenised at a time.


class Chat:
    """A tokenizer with the run's chat template, its options and the model's vision processor."""

    def __init__(self, tokenizer: Any, data: DataConfig, vision: Vision | None = None) -> None:
        self.tokenizer = tokenizer
        self.data = data
        self.vision = vision
        self.takes_media = bool(vision and takes_media(vision.config))
        self._patterns: dict[tuple[int, ...], re.Pattern[str]] = {}
        if data.chat_template:
            tokenizer.chat_template = _template(data.chat_template)  # The trained model is saved with it.
        _flatten_globals(tokenizer.chat_template)
        bos = tokenizer.bos_token_id
        with_special = tokenizer("a")["input_ids"]
        without_special = tokenizer("a", add_special_tokens=False)["input_ids"]
        adds_bos = with_special[:1] == [bos] and without_special[:1] != [bos]
        self._bos = [bos] if adds_bos else []

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        """Add data.system_prompt to messages that have no system message of their own."""
        if self.data.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.data.system_prompt}, *messages]

    def render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        """Render one conversation with the chat template. Raise ValueError if the template refuses it."""
        return self.render_all([messages], tools, **options)[0]

    def render_all(self, chats: list[list[Message]], tools: Any = None, **options: Any) -> list[str]:
        """Render several conversations that share their tools and options, in one call where possible."""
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
            # A model's own tokenizer code may not accept a batch of chats.
            takes_many = apply.func.__qualname__.startswith("PreTrainedTokenizerBase.")
            texts = apply(chats) if takes_many and len(chats) > 1 else [apply(messages) for messages in chats]
        except Exception as error:
            raise ValueError(f"the chat template fails on it with {type(error).__name__}: {error}") from error
        return list(map(self.vision.spaced, texts)) if self.vision and self.takes_media else texts

    def encode(self, texts: list[str], rendered: list[bool]) -> list[list[int]]:
        """Tokenise texts. One that is not `rendered` by the chat template gets a BOS token if it lacks one."""
        pairs = zip(self._encode_quickly(texts) or self._encode(texts), rendered, strict=True)
        return [self._missing_bos(ids, is_chat) + ids for ids, is_chat in pairs]

    def encode_with_spans(self, texts: list[str], rendered: list[bool]) -> list[tuple[list[int], np.ndarray]]:
        """Tokenise as `encode` does, and also return each token's character range in an array [tokens, 2]."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise UsageError("Supervised training needs a tokenizer with a tokenizer.json. Convert the model's to one.")
        results = []
        for ids, spans, is_chat in zip(encoded["input_ids"], encoded["offset_mapping"], rendered, strict=True):
            bos = self._missing_bos(ids, is_chat)
            results.append((bos + ids, np.array([(0, 0)] * len(bos) + spans).reshape(-1, 2)))
        return results

    def expand(self, ids: list[int], media: Sequence[Media]) -> tuple[Ids, tuple[Media, ...], Any]:
        """Replace image and video markers with their tokens as Vision.expand does. A text model's ids stay the same."""
        if self.vision and self.takes_media:
            return self.vision.expand(ids, media)
        return np.array(ids, np.int32), (), slice(None)

    def pattern_of(self, ids: tuple[int, ...]) -> re.Pattern[str]:
        """Return a pattern for the text of those ids that are added tokens, which a tokenizer never splits."""
        if ids not in self._patterns:
            added = [token.content for index, token in self.tokenizer.added_tokens_decoder.items() if index in ids]
            self._patterns[ids] = re.compile("|".join(map(re.escape, sorted(added, key=len)[::-1])) or "(?!)")
        return self._patterns[ids]

    def special_among(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """Return those of the ids that are special tokens or the EOS token."""
        return tuple(index for index in ids if index in self._special_ids)

    def escaped(self, message: Message, tokens: re.Pattern[str] | None = None) -> Message:
        """Return the message with `escaped_text` applied to all the text in its content."""
        content = message.get("content")
        if not isinstance(content, list):
            return message | {"content": self.escaped_text(content or "", tokens)}
        parts = []
        for part in content:
            has_text = isinstance(part, dict) and "text" in part
            parts.append(part | {"text": self.escaped_text(part["text"], tokens)} if has_text else part)
        return message | {"content": parts}

    def escaped_text(self, text: str, tokens: re.Pattern[str] | None = None) -> str:
        """Mark `tokens` in the text so that `encode_escaped` treats them as ordinary text.

        By default, all special tokens are marked.
        """
        text = text.replace(_BREAK, "").encode(errors="replace").decode()  # tokenizers fail on half a surrogate pair
        return (tokens or self._special).sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)

    def is_escaped(self, text: str) -> bool:
        """Return whether `escaped_text` has marked a token in the text."""
        return _BREAK in text

    def encode_escaped(self, text: str, media: Sequence[Media], is_start: bool = True) -> tuple[Ids, tuple[Media, ...]]:
        """Tokenise rendered text that may hold escaped tokens, and expand its image and video markers."""
        return self.expand(self.encode_apart(text, is_start), media)[:2]

    def encode_apart(self, text: str, is_start: bool = True) -> list[int]:
        """Tokenise text without a BOS token, treating escaped tokens as ordinary text.

        Set `is_start` to False if the text follows other tokens.
        """
        ids: list[int] = []
        for index, piece in enumerate(text.split(_BREAK)):
            lead, count = ("", 0) if is_start and not index else self._lead
            ids += self._encode([lead + piece])[0][count:]
        return ids

    def window(self, text: str, limit: int) -> tuple[int, int]:
        """Return the character range of a huge text that is worth tokenising.

        The range has well over `limit` tokens, at the end that truncation keeps. Cutting first matters because a
        tokenizer needs hundreds of bytes of memory for each character that it is given at once.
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
        """What probing has shown about the chat template."""
        return Template(self.tokenizer, self.data.chat_template_kwargs)

    @cached_property
    def tool_format(self) -> ToolFormat:
        """The format in which this model is told of tools and calls them."""
        return ToolFormat(self.template)

    @cached_property
    def reader(self) -> ReplyReader:
        """The reader that splits this model's replies into reasoning, calls and answer."""
        return ReplyReader(self.template)

    def call_parser(self, row: dict[str, Any]) -> CallParser | None:
        """Return a parser for the tool calls in replies to the row, or None if the row offers no tools."""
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
        """A prefix to tokenise text after, and its number of tokens.

        Without a prefix, some tokenizers put a space before the start of a text.
        """
        added = self.tokenizer.added_tokens_decoder.values()
        lead = next((token.content for token in added if token.special and not token.rstrip), "")
        if self.tokenizer.tokenize(lead + "a")[bool(lead)].startswith("▁"):  # Some do so after a special token too.
            lead = "\n"
        return lead, len(self._encode([lead])[0])

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _encode_quickly(self, texts: list[str]) -> list[list[int]] | None:
        """Tokenise the texts' common prefix only once. Return None if that does not apply, or if a spot check differs.

        The prefix is cut at a special token, since no other token spans one.
        """
        if not (backend := getattr(self.tokenizer, "backend_tokenizer", None)) or len(texts) < 100:
            return None
        cut = max((token.start() for token in self._special.finditer(commonprefix(texts))), default=0)  # noqa: RUF071
        start, *trials = self._encode([texts[0][:cut], *texts[:: len(texts) // 8]])
        rests = backend.encode_batch_fast([text[cut:] for text in texts], add_special_tokens=False)
        encoded = [start + rest.ids for rest in rests]
        return encoded if encoded[:: len(texts) // 8] == trials else None

    def _missing_bos(self, ids: list[int], rendered: bool) -> list[int]:
        """Return the BOS token that plain text lacks. A chat template writes its own special tokens."""
        return [] if rendered or ids[:1] == self._bos else self._bos


def _flatten_globals(template: Any) -> None:
    """Make the template's globals a dict, since copying a ChainMap for every chat doubles Jinja's rendering time."""
    with suppress(Exception):  # Only speed depends on this.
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
