"""Scores episodes with a reward model, which is a sequence classifier."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Literal

import numpy as np

from rlcore import Episode, Group, Prompt, Score, Trajectory
from rlcore.batches import rows_of
from rlcore.contracts import Extent, Need, RewardCapability
from rlcore.episodes import without_media
from rlcore.roles import EngineRole

_MARK = "\0"  # stands for the response


@dataclass
class Classifier:
    """Scores with the model at reward_model.path, which reads the conversation in its own template and tokens."""

    truncation: Literal["fail", "left", "right"] = "fail"  # An episode beyond that model's context fails or is cut.
    reasoning: bool = False  # Give the model the whole response, with the reasoning, instead of only the answer.

    needs = frozenset({Need.REWARD_MODEL})
    supports = frozenset({RewardCapability.BATCHES})

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        """Accept any prompts, since a reward model needs no reference answer."""

    async def start(self, role: EngineRole) -> None:
        """Keep the role that runs the reward model, once its workers are up."""
        self._role = role
        self._tokenizer = role.model.tokenizer
        self._turn = asyncio.Lock()

    async def score(self, group: Group) -> list[Score]:
        """Leave the episodes without a reward until `score_batch`."""
        return [Score(None) for _ in group.episodes]

    async def score_batch(self, groups: Sequence[Group]) -> list[list[Score]]:
        """Tokenise the episodes for the reward model, and score them all in one call to its workers."""
        # Greedy episodes are scored concurrently with the others, and every worker must get the calls in one order.
        async with self._turn:
            read = await asyncio.to_thread(lambda: [self._read(group) for group in groups])
            rows = rows_of(read)
            values = iter((await self._role.logprobs(rows)).tolist() if rows else ())
        return [[Score(next(values)) if e.trajectories else e.score for e in group.episodes] for group in read]

    async def close(self) -> None:
        """Do nothing, since the session owns the reward model's workers."""

    def _read(self, group: Group) -> Group:
        """Return the group in this model's tokens. An episode that it cannot read gets an error instead."""
        episodes = []
        prompt = replace(group.prompt, messages=without_media(group.prompt), media=())
        for episode in group.episodes:
            text = episode.response if self.reasoning else episode.answer
            try:
                trajectory = Trajectory(self._fitted(self._encode(prompt, text)))
            except Exception as error:
                episodes.append(Episode([], score=Score(None, error=f"The reward model cannot read it: {error}")))
                continue
            trajectory.add_tokens([0], trained=True)  # a value is that of the state before a trained token
            episodes.append(Episode([trajectory]))
        texts: Any = [t.token_ids[:-1].tolist() for episode in episodes for t in episode.trajectories]
        shared = np.array(commonprefix(texts) or [], np.int32)  # noqa: RUF071
        return Group(replace(prompt, token_ids=shared), episodes)

    def _encode(self, prompt: Prompt, response: str) -> list[int]:
        def encode(text: str, special: bool = False, split: bool = False) -> list[int]:
            return self._tokenizer(
                text, add_special_tokens=special, split_special_tokens=split, verbose=False
            ).input_ids

        if not self._tokenizer.chat_template:
            turns = [prompt.content] if prompt.messages is None else [f"{m['content']}\n\n" for m in prompt.messages]
            return encode("".join(map(str, turns)) + response, special=True, split=True)
        if encode(response) == (as_text := encode(response, split=True)):
            return encode(self._render(prompt, response))
        # The response spells a special token, and must not end its turn with that.
        before, _, after = self._render(prompt, _MARK).rpartition(_MARK)
        return encode(before) + as_text + encode(after)

    def _render(self, prompt: Prompt, response: str) -> str:
        messages = list(prompt.messages or [{"role": "user", "content": prompt.content}])
        begun = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        messages.append({"role": "assistant", "content": begun + response})
        return self._tokenizer.apply_chat_template(messages, tokenize=False)

    def _fitted(self, ids: list[int]) -> list[int]:
        model = self._role.model
        limit = model.context_length
        if len(ids) > limit and self.truncation == "fail":
            raise ValueError(f"its {len(ids)} tokens exceed {limit}. Set truncation to left or right to cut them.")
        ids = ids[-limit:] if self.truncation == "left" else ids[:limit]
        # transformers scores the last token that is not padding, even if the end token is the pad token.
        while len(ids) > 1 and ids[-1] == getattr(model.config.get_text_config(), "pad_token_id", None):
            ids.pop()
        return ids
