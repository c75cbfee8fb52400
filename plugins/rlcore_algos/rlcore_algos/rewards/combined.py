"""Adds up several reward managers, each on the rows that it is meant for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlcore import Episode, Group, Prompt, Score, UsageError
from rlcore.config import Count, NonNegative
from rlcore.contracts import Extent, Need, RewardCapability, needs, supports
from rlcore.errors import suggest
from rlcore.rewards import FunctionRewards, with_part
from rlcore.roles import EngineRole
from rlcore.runtime import gather, resolved
from rlcore_algos.rewards.part import Part


@dataclass
class Combined(FunctionRewards):
    """Adds up `function`, the parts and the overlong penalty. `function` skips data sources that a part names."""

    # Each label maps to a part's `weight` and `data_sources`, and to the options of its reward manager.
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    overlong_limit: Count | None = None  # The penalty is full at this many sampled tokens. If unset, there is none.
    overlong_buffer: Count | None = None  # The penalty grows over this many tokens, by default a fifth of the limit.
    overlong_penalty: NonNegative = 1.0  # This much is subtracted at the limit.

    supports = FunctionRewards.supports | {RewardCapability.BATCHES}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlong_buffer and self.overlong_buffer > (self.overlong_limit or 0):
            raise ValueError(
                "overlong_buffer must lie within overlong_limit. Set that limit to rollout.max_new_tokens."
            )
        if self.weights and self.function is None:
            raise ValueError("weights applies only to `function`. To weight a part, set parts.LABEL.weight.")
        self._parts = [Part.of(label, options) for label, options in self.parts.items()]
        self._routed = {source for part in self._parts for source in part.data_sources}
        self.needs = {need for part in self._parts for need in needs(part.manager)}

    def prepare(self, prompts: Sequence[Prompt], extent: Extent) -> None:
        """Check that something scores every row, and prepare each part with the rows that it takes."""
        present = {prompt.data_source for prompt in prompts}
        absent = sorted(self._routed - present)
        if absent and extent.rows:  # Without a number of rows, these prompts are only some of the data.
            raise UsageError(f"reward.parts: no row has the data_source {absent[0]}. {suggest(absent[0], present)}")
        if self.function is not None:
            super().prepare([prompt for prompt in prompts if self._has_function(prompt)], extent)
            if clashes := sorted(set(self.parts) & set(self._names)):
                raise UsageError(
                    f"reward.parts.{clashes[0]} would be logged under reward.function's name. Give it another label."
                )
        for prompt in prompts:
            if not (self._has_function(prompt) or any(part.takes(prompt) for part in self._parts)):
                raise UsageError(
                    f"Nothing scores {prompt.origin}, of the data_source {prompt.data_source}. Set reward.function, "
                    "or name that source in one of reward.parts."
                )
        for part in self._parts:
            part.manager.prepare([prompt for prompt in prompts if part.takes(prompt)], extent)

    async def start(self, role: EngineRole) -> None:
        """Hand the reward model's role to the parts that need it."""
        for part in self._parts:
            if Need.REWARD_MODEL in needs(part.manager):
                await part.manager.start(role)

    async def score(self, group: Group) -> list[Score]:
        """Add up the function and the parts that can score one group at a time."""
        parts = [part for part in self._parts if part.takes(group.prompt) and not part.waits_for_batch]
        totals, *by_part = await gather([self._function_scores(group), *(part.manager.score(group) for part in parts)])
        for part, scores in zip(parts, by_part, strict=True):
            totals = part.added(totals, scores)
        return totals

    async def score_batch(self, groups: Sequence[Group]) -> list[list[Score]]:
        """Add the parts that need the whole batch, and then the overlong penalty."""
        totals = [[episode.score for episode in group.episodes] for group in groups]
        for part in self._parts:
            if part.waits_for_batch and (own := [i for i, group in enumerate(groups) if part.takes(group.prompt)]):
                for index, scores in zip(own, await part.score_batch([groups[i] for i in own]), strict=True):
                    totals[index] = part.added(totals[index], scores)
        return [
            [
                self._shaped(episode, score, group.is_validation)
                for episode, score in zip(group.episodes, own, strict=True)
            ]
            for group, own in zip(groups, totals, strict=True)
        ]

    def columns_read(self) -> set[str]:
        """Return the columns that the function or any part reads."""
        managers = [part.manager for part in self._parts if supports(part.manager, RewardCapability.INPUTS)]
        return super().columns_read().union(*(manager.columns_read() for manager in managers))

    def code_digest(self) -> dict[str, str]:
        """Return the digests of the function and of each part's functions, which go under the part's label."""
        digests = super().code_digest()
        for part in self._parts:
            if supports(part.manager, RewardCapability.INPUTS):
                digests |= {f"{part.label}/{name}": digest for name, digest in part.manager.code_digest().items()}
        return digests

    def state(self) -> Any:
        """Return what each stateful part wants in a checkpoint, by its label."""
        return {part.label: part.manager.state() for part in self._parts if hasattr(part.manager, "state")}

    async def restore(self, state: Any) -> None:
        """Give each part the state that was saved under its label."""
        for part in self._parts:
            if part.label in state:
                await resolved(part.manager.restore(state[part.label]))

    async def close(self) -> None:
        """Stop the function's workers, and close every part."""
        await gather([super().close(), *(part.manager.close() for part in self._parts)])

    def _has_function(self, prompt: Prompt) -> bool:
        return self.function is not None and prompt.data_source not in self._routed

    async def _function_scores(self, group: Group) -> list[Score]:
        return await super().score(group) if self._has_function(group.prompt) else [Score(None)] * len(group.episodes)

    def _shaped(self, episode: Episode, score: Score, is_validation: bool) -> Score:
        """Subtract DAPO's soft overlong penalty (Yu et al., 2025), which grows linearly over the buffer.

        In validation the penalty is only logged, so that the reward there is the task's.
        """
        if not (limit := self.overlong_limit) or score.reward is None:
            return score
        length = sum(int(trajectory.trained.sum()) for trajectory in episode.trajectories)
        share = min(max(1 - (limit - length) / (self.overlong_buffer or limit / 5), 0), 1)
        penalty = Score(0 - share * self.overlong_penalty, {"unshaped": score.reward})
        return with_part(score, "overlong", 0 if is_validation else 1, penalty)
