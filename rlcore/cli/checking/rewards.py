"""Tries the reward on a reference answer and on a wrong one."""

import logging
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from rlcore.batches import rows_of
from rlcore.contracts import AdvantageCapability, Need, needs, supports
from rlcore.episodes import Episode, Generation, Group, Prompt, Score, Trajectory
from rlcore.errors import UsageError
from rlcore.objective import Scored
from rlcore.rewards.scoring import finish_scoring, scored
from rlcore.runtime.concurrency import gather
from rlcore.trainer.preparing import Prepared
from rlcore.trainer.sources.dynamic_sampling import require_part

log = logging.getLogger("rlcore")

_FORMS = ("{}", "#### {}", "\\boxed{{{}}}", "Answer: {}", "<answer>{}</answer>")  # prompts often ask for these
_WRONG = "-31415.9"
_SOURCES = 8  # one row is tried from each of this many data sources


def try_reward(prompts: Sequence[Any], run: Prepared) -> Iterator[str]:
    """Yield the rewards of a right and a wrong answer for each data source, and warn if the right one is no higher."""
    parts = run.config.components
    manager = parts.reward
    if Need.REWARD_MODEL in needs(manager):
        yield "not tried, since that would load the reward model"
        return
    if supports(parts.advantage, AdvantageCapability.NO_REWARDS) or (
        getattr(manager, "function", True) is None and not getattr(manager, "parts", None)
    ):
        return
    firsts = list({prompt.data_source: prompt for prompt in reversed(prompts)}.values())[::-1][:_SOURCES]
    groups = [_group(prompt, run) for prompt in firsts]
    run.session.run(_score(groups, manager))
    for group in groups:
        scores = [episode.score for episode in group.episodes]
        origin = group.prompt.origin
        if all(score.error for score in scores):
            raise UsageError(f"The reward fails on {origin}. Mend it, or the row:\n{scores[0].error}")
        right = group.episodes[: len(_FORMS)]
        wrong = group.episodes[len(_FORMS) :]
        best = max(range(len(_FORMS)), key=lambda form: _value(right[form].score) - _value(wrong[form].score))
        yield f"{origin}: " + ", and ".join(
            f"{e.response[-60:]!r} gets {e.score.reward}" for e in (right[best], wrong[best])
        )
        if group.prompt.answer is not None and not _value(right[best].score) > _value(wrong[best].score):
            log.warning(
                "The reward does not prefer the reference answer of %s, in any common form. Check both.", origin
            )
        if errors := [score.error for score in scores if score.error]:
            log.warning(
                "The reward fails on some forms of an answer, which would get the lowest reward:\n%s", errors[0]
            )
    _check_parts(groups, run)


def _check_parts(groups: list[Group], run: Prepared) -> None:
    """Raise UsageError if a setting names a part that the reward does not have."""
    if by := run.config.algorithm.filter_groups:
        require_part(by, groups)
    advantage = run.config.components.advantage
    if needs(advantage) <= {"groups"} and all(e.score.reward is not None for group in groups for e in group.episodes):
        advantage(Scored.of(groups, rows_of(groups)))


def _group(prompt: Prompt, run: Prepared) -> Group:
    answer = prompt.answer.get("target", prompt.answer) if isinstance(prompt.answer, dict) else prompt.answer
    if isinstance(answer, list | tuple) and answer:
        answer = answer[0]
    elif answer is None:
        answer = "42"
    if isinstance(answer, float):
        answer = f"{Decimal(repr(answer)):f}"  # a model would not write 1e-05
    episodes = []
    for response in (form.format(text) for text in (answer, _WRONG) for form in _FORMS):
        trajectory = Trajectory(prompt.token_ids, prompt.media)
        ids = run.model.tokenizer.encode(response, add_special_tokens=False) or [0]
        trajectory.add_generation(Generation(ids, [-1.0] * len(ids), [0] * len(ids), "stop"))
        episodes.append(Episode([trajectory], response))
    return Group(prompt, episodes)


async def _score(groups: list[Group], manager: Any) -> None:
    try:
        await finish_scoring(await gather(scored(group, manager) for group in groups), manager)
    finally:
        await manager.close()


def _value(score: Score) -> float:
    return -1e30 if score.reward is None else score.reward
