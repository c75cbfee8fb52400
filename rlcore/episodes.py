"""The data of a run, from a prompt to a scored group. Tokens are the truth: text is only ever derived."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlcore.replies import split_reasoning

Ids = NDArray[np.int32]
Message = dict[str, Any]
FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a video, still encoded, and the tokens that stand for it. rlcore.model.vision gives its tensors."""

    kind: Literal["image", "video"]
    files: tuple[bytes | str, ...] = field(repr=False)  # contents or paths; several are a video's frames
    key: str  # a digest of the contents
    size: tuple[int, int, int]  # frames, height and width, before the processor
    start: int = 0  # of its tokens in a sequence, those that frame or divide it included
    length: int = 0
    patches: int = 0  # that the encoder computes

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(slots=True)
class Prompt:
    """A row of data, ready for the model."""

    token_ids: Ids
    row: dict[str, Any] = field(default_factory=dict)  # every column, as it was read
    origin: str = ""  # its file and line, for messages
    content: str | list[Message] = ""  # text or messages, as in the row, with data.prompt_template applied
    messages: list[Message] | None = None  # what the chat template rendered; None for a plain prompt
    answer: Any = None
    data_source: str = ""
    dataset: int = 0  # which entry of data.train_files it is from
    weight: float | None = None  # that entry's, in a weighted mixture
    media: tuple[Media, ...] = ()
    tools: Any = None  # the schemas that the chat template rendered
    agent: str | None = None  # the one that its row chose


@dataclass(frozen=True, slots=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0  # applied after top_k
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    return_kept_ids: bool = False
    return_experts: bool = False

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


@dataclass(frozen=True, slots=True)
class Request:
    token_ids: Ids
    sampling: Sampling
    seed: int  # from 0 to 2**63 - 1
    media: tuple[Media, ...] = ()


@dataclass(slots=True)
class Generation:
    """A rollout's answer to a request. The token that caused a stop is part of it."""

    token_ids: list[int]
    logprobs: list[float]  # after temperature, and renormalised over the kept ids
    versions: list[int]  # of the weights that sampled each token
    finish_reason: FinishReason
    kept_ids: list[Ids] | None = None  # for each token, those that top-k and top-p left to choose from
    experts: NDArray[np.int16] | None = None  # [the prompt's tokens and all but the last of these, layers, top-k]
    text: str = ""  # the reply as a reward would see it; only Session.generate fills it in


class Trajectory:
    """One context as the model saw it. `logprobs`, `versions` and `kept_ids` cover its trained tokens."""

    # Defaults, for subclasses and stored objects that set neither.
    media: tuple[Media, ...] = ()
    turn_rewards: tuple[tuple[int, float], ...] = ()  # each with the number of trained tokens before it

    def __init__(self, token_ids: ArrayLike, media: Sequence[Media] = ()) -> None:
        self.token_ids: Ids = np.asarray(token_ids, np.int32)
        self.media = tuple(media)
        self.trained = np.zeros(len(self.token_ids), bool)
        self.logprobs = np.zeros(0, np.float32)
        self.versions = np.zeros(0, np.int32)
        self.kept_ids: list[Ids] = []
        self.experts: NDArray[np.int16] | None = None  # as in a Generation, for its leading tokens

    def __len__(self) -> int:
        return len(self.token_ids)

    def add_tokens(self, token_ids: ArrayLike, trained: bool = False, media: Sequence[Media] = ()) -> None:
        """Appends tokens that the model did not sample, such as a tool's output. `media` are placed within them."""
        self.media += tuple(replace(each, start=len(self) + each.start) for each in media)
        added = np.asarray(token_ids, np.int32)
        self.token_ids = np.concatenate([self.token_ids, added])
        self.trained = np.concatenate([self.trained, np.full(len(added), trained)])

    def add_generation(self, generation: Generation) -> None:
        self.add_tokens(generation.token_ids, trained=True)
        self.logprobs = np.concatenate([self.logprobs, np.asarray(generation.logprobs, np.float32)])
        self.versions = np.concatenate([self.versions, np.asarray(generation.versions, np.int32)])
        self.kept_ids = self.kept_ids + (generation.kept_ids or [])
        if (experts := generation.experts) is not None:  # earlier tokens keep those that they were sampled with
            known = experts[:0] if self.experts is None else self.experts
            self.experts = np.concatenate([known, experts[len(known) :]])

    def add_reward(self, reward: float) -> None:
        """For the turn that was sampled last. An episode's turn rewards are a part of its reward, named "turns"."""
        self.turn_rewards += ((int(self.trained.sum()), float(reward)),)


@dataclass(slots=True)
class Score:
    reward: float | None  # None: the episode is not judged, and is left out of training
    parts: dict[str, float] = field(default_factory=dict)  # logged, and seen by the advantage
    error: str | None = None  # the traceback or the time limit behind a failure
    prediction: str | None = None  # the answer that the reward found, for majority votes
    is_outage: bool = False  # the error is not the model's doing, as when a judge cannot be reached


@dataclass(slots=True)
class Call:
    """A tool call that a reply makes."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it cannot be read, in words for the model
    id: str = ""


@dataclass(slots=True)
class Reply:
    """What the model said in one turn, split by the format of its chat template."""

    answer: str = ""  # without reasoning and calls; empty if the reasoning never ended
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass(slots=True)
class Episode:
    """One attempt at a prompt: one trajectory, or several if the agent rewrote its context."""

    trajectories: list[Trajectory]
    response: str = ""  # the last reply, with its reasoning
    finish_reason: FinishReason = "stop"
    score: Score = field(default_factory=lambda: Score(None))
    messages: list[Message] | None = None  # the whole chat, for people to read
    metrics: dict[str, float] = field(default_factory=dict)  # logged as agent/NAME, by their means
    reply: Reply | None = None  # `response`, split; the run fills it in before rewards see the episode
    completion: list[Message] | None = None  # every turn after the prompt, in OpenAI's form, if there are several
    advantage: ArrayLike | None = None  # for a Session, in place of the recipe's: a number, or one a trained token

    @property
    def reward(self) -> float | None:
        """The reward of its score. Setting it gives the episode a new score, without any earlier error."""
        return self.score.reward

    @reward.setter
    def reward(self, reward: float | None) -> None:
        reward = None if reward is None else float(reward)
        self.score = replace(self.score, reward=reward, error=None, is_outage=False)

    @property
    def answer(self) -> str:
        """The response without its reasoning and calls. Shipped rewards judge this."""
        return self.reply.answer if self.reply else split_reasoning(self.response)[1]


@dataclass(slots=True)
class Group:
    """The episodes of one prompt."""

    prompt: Prompt
    episodes: list[Episode]
    step: int = 0  # for which it was drawn
    temperature: float = 1.0  # at which it was sampled
    greedy: Episode | None = None  # scored and never trained on, for an advantage that needs it
    dropped: bool = False  # by algorithm.filter_groups: reported, and not trained on
    occurrence: int = 0  # which of the run's drawn prompts it is
    is_validation: bool = False  # so a reward must not be shaped
    vocabulary: str = ""  # a digest of the tokenizer, if a Session made the group
    sampler: str = ""  # names that Session's weights, whose versions the tokens then refer to


@dataclass(slots=True)
class ToolResult:
    text: str = ""
    images: list[Any] = field(default_factory=list)  # PIL images, or the contents or paths of files
    reward: float | None = None  # for the turn that called


def oldest_version(episodes: Sequence[Episode], otherwise: int) -> int:
    """Of the weights that sampled any of their tokens."""
    return min((int(t.versions.min()) for e in episodes for t in e.trajectories if len(t.versions)), default=otherwise)


def text_of(ids: Ids, tokenizer: Any, **options: Any) -> str:
    """transformers checks the type of every item of a list, which adds half to a fast tokenizer's time."""
    return tokenizer.decode(ids if getattr(tokenizer, "is_fast", False) else ids.tolist(), **options)


def shown_text(ids: Ids, media: Sequence[Media], tokenizer: Any, start: int = 0) -> str:
    """From `start` on, with a few words in place of each image's tokens."""
    parts = []
    for each in media:
        if start <= each.start < len(ids):
            parts += [text_of(ids[start : each.start], tokenizer), f"[{each.kind} of {each.length} tokens]"]
            start = each.end
    return "".join(parts) + text_of(ids[start:], tokenizer)


def without_media(prompt: Prompt) -> list[Message] | None:
    """Its messages for a model of text, with a word in place of each image."""

    def text(content: Any) -> Any:
        return "".join(p.get("text", f"[{p['type']}]") for p in content) if isinstance(content, list) else content

    return [m | {"content": text(m["content"])} for m in prompt.messages or ()] if prompt.media else prompt.messages
