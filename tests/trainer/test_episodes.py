"""What the core does with episodes of several turns and trajectories."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from runs import lines

import rlcore
from rlcore import Episode, Group, Media, Prompt, Score, Scored, Trajectory
from rlcore.batches import rows_of
from rlcore.batches.planning import plan
from rlcore.data.episode_files import pack_groups, unpack_groups


@dataclass
class Rewarding:
    each: float = 0.25

    supports = frozenset({"turn_rewards"})

    async def __call__(self, prompt, policy):
        trajectory = Trajectory(prompt.token_ids)
        for _ in range(2):
            await policy.generate(trajectory, 2)
            trajectory.add_reward(self.each)
        return Episode([trajectory], metrics={"turns": 2})


def trajectory(ids, trained):
    made = Trajectory(ids)
    made.trained[trained] = True
    return made


@pytest.mark.parametrize(("function", "total"), [(lambda completions: [1] * len(completions), 1.5), (None, 0.5)])
def test_turn_rewards_add_to_the_reward(settings, function, total):
    line = rlcore.run("grpo", settings | {"agent": Rewarding, "reward.function": function}).metrics[0]
    assert (line["reward/mean"], line["reward/turns/mean"], line["agent/turns"]) == (total, 0.5, 2)


def test_turn_reward_falls_on_its_turns_last_token():
    first, second = trajectory([1, 2, 3, 4, 5], [1, 2, 4]), trajectory([1, 6, 7], [1, 2])
    first.turn_rewards = ((2, 0.25), (3, 0.5))
    groups = [Group(Prompt(np.array([1])), [Episode([first, second], score=Score(2.0))])]
    assert Scored.of(groups, rows_of(groups)).token_rewards.tolist() == [0, 0.25, 0.5, 0, 1.25]


def test_trajectories_of_an_episode_share_a_micro_batch_in_which_their_prefix_counts_once():
    history = list(range(1, 101))
    episodes = [Episode([trajectory([*history[:n], 200 + e], [n]) for n in (60, 80, 100)]) for e in range(2)]
    rows = rows_of([Group(Prompt(np.array(history[:2])), episodes)])
    columns = [len(row.ids) for row in rows], [row.prefix for row in rows], [0] * 6
    assert plan(*columns, 2, 110, lambda a, b: b - a, overlaps=[row.overlap for row in rows]) == [
        [[0, 1, 2]],
        [[3, 4, 5]],
    ]


def test_rows_choose_their_agents(settings):
    names = ["generous", None, "single_turn"]
    settings |= {"data.train_files": [{"question": "Well?", "agent_name": name} for name in names]}
    settings |= {"agent": Rewarding, "sampler": "sequential", "trainer.total_steps": 1}
    agents = {"generous": {"name": f"{__file__}:Rewarding", "each": 2}}
    folder = rlcore.run("grpo", settings | {"data.agents": agents}).output_dir
    assert [line["parts"].get("turns") for line in lines(folder / "samples/train_1.jsonl")[::4]] == [4, 0.5, None]


def test_row_cannot_name_a_file_to_run(settings, tmp_path):
    (tmp_path / "planted.py").write_text("import sys; sys.planted = True")
    rows = [{"question": "?", "agent_name": f"{tmp_path}/planted.py:A"}]
    with pytest.raises(rlcore.UsageError, match="names no agent"):
        rlcore.run("grpo", settings | {"data.train_files": rows})
    assert not hasattr(sys, "planted")


def test_stored_group_comes_back_whole():
    media = Media("video", (b"a frame", "/another.png"), "key", (2, 8, 8), 1, 2, 16)
    sampled = Trajectory([1, 2, 3], [media])
    experts = np.arange(16, dtype=np.int16).reshape(4, 2, 2)
    sampled.add_generation(
        rlcore.Generation([4, 5], [-0.5, -1], [2, 3], "stop", [np.array([4]), np.array([5, 6])], experts)
    )
    sampled.add_reward(0.5)
    episode = Episode(
        [sampled], "text", "length", Score(1.0, {"a": 2}), [{"role": "user", "content": "x"}], {"calls": 1}
    )
    (group,) = unpack_groups(pack_groups([Group(Prompt(np.array([1, 2, 3]), media=(media,)), [episode], occurrence=7)]))
    np.testing.assert_equal(vars(group.episodes[0].trajectories.pop()), vars(episode.trajectories.pop()))
    assert (group.episodes, group.occurrence, group.prompt.media) == ([episode], 7, (media,))


def test_episodes_of_format_version_1_still_train(settings):
    stored = Path(__file__).with_name("episodes_version_1.parquet")
    line = rlcore.run("grpo", settings | {"source": "replay", "source.path": stored, "trainer.total_steps": 1}).metrics[
        0
    ]
    assert line["grad_norm"] > 0
    assert line["logprob_gap/max"] < 1e-4


def test_group_seed_is_shared_by_a_group_and_new_for_each_draw(settings):
    @dataclass
    class Seeded(Rewarding):
        async def __call__(self, prompt, policy):
            seeds.append(policy.group_seed)
            return await super().__call__(prompt, policy)

    seeds = []
    rlcore.run("grpo", settings | {"agent": Seeded, "data.train_files": [{"question": "The only row?"}]})
    assert list(Counter(seeds).values()) == [4] * 6


def test_turn_rewards_do_not_stand_in_for_a_reward_that_is_missing(settings):
    half = {"agent": Rewarding, "reward.function": lambda completions: [1, None, 0, float("nan")]}
    line = rlcore.run("grpo", settings | half).metrics[0]
    assert (line["reward/failed"], line["reward/mean"]) == (6, 1)


@pytest.mark.parametrize("name", ["openai", "tool_agent", "a customer"])
def test_row_that_names_no_working_agent_is_refused_unless_the_column_is_ignored(settings, name):
    settings |= {"data.train_files": [{"question": "Well?", "agent_name": name}]}
    with pytest.raises(rlcore.UsageError, match=rf"(?s)row 1: agent_name is '{name}'.*data.agent_key=null"):
        rlcore.run("grpo", settings)
    assert rlcore.run("grpo", settings | {"data.agent_key": None}).metrics[0]["grad_norm"] > 0


def test_verls_name_means_the_configured_agent(settings):
    settings |= {"data.train_files": [{"question": "Well?", "agent_name": "tool_agent"}]}
    assert (
        rlcore.run("grpo", settings | {"data.agents": {"tool": f"{__file__}:Rewarding"}}).metrics[0]["agent/turns"] == 2
    )
