"""Makes every row a prompt of tokens, so that a bad or overlong one shows before the first step."""

import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rlcore.agents import Agents
from rlcore.config import DataConfig
from rlcore.contracts import supports
from rlcore.data.chat import Chat
from rlcore.data.columns import Columns, template_options
from rlcore.data.datasets import Dataset, read_datasets
from rlcore.data.media import media_in, row_media, whole_media, with_media
from rlcore.data.rows import Kept, in_parts, keeps_overlong, row_errors, text_is_chat
from rlcore.episodes import Prompt
from rlcore.errors import UsageError
from rlcore.model import Model

log = logging.getLogger("rlcore")

_CHARACTERS_A_TOKEN = 100  # more than any text has on average
_Options = dict[str, Any]


def load_prompts(split: str, data: DataConfig, model: Model, agents: Agents | None = None) -> Kept[Prompt]:
    chat, prompts = Chat(model.tokenizer, data, model.vision), Kept[Prompt]()
    limit = min(data.max_prompt_length or model.context_length, model.context_length - 1)
    for dataset in read_datasets(getattr(data, f"{split}_files"), split):
        found = _prompts(dataset, chat, agents, limit)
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


def _prompts(dataset: Dataset, chat: Chat, agents: Agents | None, limit: int) -> list[Prompt]:
    columns, prompts = Columns.for_prompts(dataset, chat.data), []
    as_chat = text_is_chat(columns, chat)
    read = functools.partial(_read, columns=columns, chat=chat, as_chat=as_chat, agents=agents)
    most = max(_CHARACTERS_A_TOKEN * limit, 2**20)  # a text far above the limit would take minutes to tokenise whole
    with ThreadPoolExecutor() as decoders, ThreadPoolExecutor(1) as tokenising:  # beside the next part's rendering
        pending: list[Future[None]] = []
        for part in in_parts(dataset):
            prompts += (made := [dataset.prompt(origin, row) for origin, row in part])
            for prompt in made:
                prompt.agent = agents.named_by(prompt) if agents else None
            whole = _texts(made, list((decoders.map if chat.takes_media else map)(read, made)), chat)
            texts = [text[-most:] if chat.data.truncation == "left" else text[:most] for text in whole]
            for earlier in pending:
                earlier.result()
            pending = [tokenising.submit(_tokenise, made, texts, chat)]
        pending[0].result()
    if prompts[0].messages is None and chat.tokenizer.chat_template and chat.data.prompt_format == "auto":
        log.warning(
            "%s: text in a column named prompt goes to the model as it is, without its chat template. Set "
            "data.prompt_format=chat to send it as a user's message, or plain to confirm this.",
            dataset.name,
        )
    return prompts


def _tokenise(prompts: list[Prompt], texts: list[str], chat: Chat) -> None:
    for prompt, ids in zip(prompts, chat.encode(texts, [p.messages is not None for p in prompts]), strict=True):
        if not ids:
            raise UsageError(f"{prompt.origin}: the prompt has no tokens. Correct or remove the row.")
        with row_errors(prompt.origin):
            prompt.token_ids, prompt.media, _ = chat.expand(ids, media_in(prompt.messages or ()))


def _read(prompt: Prompt, columns: Columns, chat: Chat, as_chat: bool, agents: Agents | None) -> _Options | None:
    """Fills in all of the prompt but its tokens. Returns its chat template's options, or None for plain text."""
    row = prompt.row
    with row_errors(prompt.origin):
        prompt.content, prompt.answer = content, _ = columns.read(row, chat.data.prompt_template)
        options, given, agent = template_options(row), row_media(row, chat.vision), agents and agents.of(prompt)
        frames = supports(agent, "framing")
        if isinstance(content, str) and not (as_chat or options["tools"] or frames or any(given.values())):
            return None
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        turns = with_media(chat.with_system_prompt(turns), chat.vision, given, prompt.origin)
        if frames:
            turns, options["tools"] = agent.frame(row, turns, options["tools"])  # type: ignore[union-attr]
        prompt.messages, prompt.tools = turns, options["tools"]
        ending = "continue_final_message" if turns[-1]["role"] == "assistant" else "add_generation_prompt"
        return options | {ending: True}


def _texts(prompts: list[Prompt], options: list[_Options | None], chat: Chat) -> list[str]:
    if options[0] and not options[0]["tools"] and options.count(options[0]) == len(options):
        with suppress(ValueError):  # a row at a time is slower, but names the bad one
            texts = chat.render_all([prompt.messages or [] for prompt in prompts], **options[0])
            "".join(texts).encode()
            return texts
    texts = []
    for prompt, own in zip(prompts, options, strict=True):
        with row_errors(prompt.origin):
            texts.append(chat.render(prompt.messages or [], **own) if own else str(prompt.content))
            texts[-1].encode()  # JSON can hold half a surrogate pair, on which tokenizers fail obscurely
    return texts
