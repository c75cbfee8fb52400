"""Turns every row into a tokenised prompt, so that a bad or overlong row is found before the first step."""

from __future__ import annotations

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rlcore.config import DataConfig
from rlcore.contracts import AgentCapability, supports
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, template_options
from rlcore.data.datasets import Dataset, read_split
from rlcore.data.fitting import Fitter, Options, require_kept
from rlcore.data.media import media_in, row_media, whole_media, with_media
from rlcore.data.rows import Kept, in_parts, keeps_overlong, row_errors, text_is_chat
from rlcore.episodes import Message, Prompt
from rlcore.errors import UsageError
from rlcore.model import Model

if TYPE_CHECKING:
    from rlcore.agents.selection import Agents


def load_prompts(split: str, data: DataConfig, model: Model, agents: Agents | None = None) -> Kept[Prompt]:
    """Return the prompts of data.train_files or data.val_files."""
    datasets = read_split(split, data)
    return prompts_of(datasets, Chat(model.tokenizer, data, model.vision), model, agents)


def prompts_of(datasets: list[Dataset], chat: Chat, model: Model, agents: Agents | None = None) -> Kept[Prompt]:
    """Return a prompt for each row, with overlong ones treated as data.truncation says."""
    data = chat.data
    prompts = Kept[Prompt]()
    limit = min(data.max_prompt_length or model.context_length, model.context_length - 1)
    writer = _PromptWriter(chat, agents, limit)
    for dataset in datasets:
        found = writer.prompts(dataset)
        lengths = [len(prompt.token_ids) for prompt in found]
        if not keeps_overlong(found, lengths, limit, data, f"prompts in {dataset.name}", "data.max_prompt_length"):
            found = [prompt for prompt in found if len(prompt.token_ids) <= limit]
        for prompt in found:
            if (excess := len(prompt.token_ids) - limit) > 0:
                start = excess if data.truncation == "left" else 0
                kept, prompt.media = whole_media(prompt.media, start, start + limit)
                prompt.token_ids = prompt.token_ids[kept]
            if not len(prompt.token_ids):
                raise UsageError(f"{prompt.origin}: truncation leaves no token. Raise data.max_prompt_length.")
        prompts += found
        prompts.dropped += len(lengths) - len(found)
    return prompts


class _PromptWriter:
    """Renders and tokenises the prompts of a data set."""

    def __init__(self, chat: Chat, agents: Agents | None, limit: int) -> None:
        self._chat = chat
        self._agents = agents
        self._limit = limit
        self._fitter = Fitter(chat, self._renderings)

    def prompts(self, dataset: Dataset) -> list[Prompt]:
        chat = self._chat
        read = functools.partial(self._read, dataset=dataset, columns=Columns.for_prompts(dataset, chat.data))
        prompts = []
        # Each part is tokenised in a thread while the next part is rendered.
        with ThreadPoolExecutor() as decoders, ThreadPoolExecutor(1) as tokenising:
            pending: list[Future[None]] = []
            for part in in_parts(dataset):
                made = [dataset.prompt(origin, row) for origin, row in part]
                prompts += made
                for prompt in made:
                    prompt.agent = self._agents.named_by(prompt) if self._agents else None
                whole = self._texts(made, list((decoders.map if chat.takes_media else map)(read, made)))
                texts = [text[slice(*chat.window(text, self._limit))] for text in whole]
                for earlier in pending:
                    earlier.result()
                pending = [tokenising.submit(self._tokenise, made, texts)]
            pending[0].result()
        return prompts

    def _read(self, prompt: Prompt, dataset: Dataset, columns: Columns) -> Options | None:
        """Fill in all of the prompt but its tokens. Return its chat template's options, or None for plain text."""
        chat = self._chat
        row = prompt.row
        with row_errors(prompt.origin):
            content, prompt.answer = columns.read(row, chat.data.prompt_template, dataset.has_text_cells(prompt.origin))
            prompt.content = content
            options = template_options(row)
            media = row_media(row, chat.vision, chat.data.ignore_columns)
            agent: Any = self._agents and self._agents.of(prompt)
            frames = supports(agent, AgentCapability.FRAMING)
            needs_chat = options["tools"] or frames or any(media.values())
            if isinstance(content, str) and not (needs_chat or text_is_chat(content, columns, chat)):
                return None
            messages = chat.with_system_prompt(columns.messages(row, content))
            messages = with_media(messages, chat.vision, media, prompt.origin)
            if frames:
                messages, options["tools"] = agent.frame(row, messages, options["tools"])
            # The model continues a final assistant message, so that message is not repaired.
            start = [messages.pop()] if len(messages) > 1 and messages[-1]["role"] == "assistant" else []
            messages, options = self._fitter.fit(messages, options)
            prompt.messages = messages + start
            prompt.tools = options["tools"]
            return options | {"continue_final_message" if start else "add_generation_prompt": True}

    def _renderings(self, messages: list[Message], options: Options) -> list[tuple[str, int]]:
        return [(self._chat.render(messages, **options, add_generation_prompt=True), len(messages))]

    def _texts(self, prompts: list[Prompt], options: list[Options | None]) -> list[str]:
        texts = None
        if options[0] and not options[0]["tools"] and options.count(options[0]) == len(options):
            with suppress(ValueError):  # Rendering row by row is slower, but names the bad one.
                texts = self._chat.render_all([prompt.messages or [] for prompt in prompts], **options[0])
        found = []
        for index, (prompt, own) in enumerate(zip(prompts, options, strict=True)):
            with row_errors(prompt.origin):
                if prompt.messages and own:
                    text = texts[index] if texts else self._chat.render(prompt.messages, **own)
                    require_kept(text, prompt.messages, prompt.tools)
                else:
                    text = str(prompt.content)
                text.encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
            found.append(text)
        return found

    def _tokenise(self, prompts: list[Prompt], texts: list[str]) -> None:
        encoded = self._chat.encode(texts, [prompt.messages is not None for prompt in prompts])
        for prompt, ids in zip(prompts, encoded, strict=True):
            if not ids:
                raise UsageError(f"{prompt.origin}: the prompt has no tokens. Correct or remove the row.")
            with row_errors(prompt.origin):
                prompt.token_ids, prompt.media, _ = self._chat.expand(ids, media_in(prompt.messages or ()))
