import threading

import pytest
from stage import Stage, rendered, rewards

from rlcore import UsageError, testing
from rlcore_algos.agents.environment import EnvironmentAgent


class Guess:
    def __init__(self, log=None):
        self.log = [] if log is None else log

    def reset(self, row, seed=None, options=None):
        self.number, self.thread = row.get("number", 7), threading.get_ident()
        self.log.append(seed)
        return "Guess my number.", {}

    def step(self, action):
        assert threading.get_ident() == self.thread
        if action == "hang":
            threading.Event().wait()
        won = action == str(self.number)
        return "No.", 1 if won else -0.5, won, action == "quit", {"won": won, "note": "text"}

    def close(self):
        self.log.append("closed")


class User:
    async def reset(self):
        pass

    async def step(self, action):
        return [{"role": "user", "content": f"Why {action}?"}], None, action == "Because"


def stage(environment, template=None, **options):
    return Stage({"name": "environment", "environment": environment, **options}, template, {"number": 5})


class TestAgent(testing.AgentSuite):
    component = EnvironmentAgent(Guess, max_tokens_per_turn=4)


class Log:
    def __init__(self):
        self.entries = []
        self.append = self.entries.append


def test_reset_may_change_its_row():
    class Takes(Guess):
        def reset(self, row):
            return super().reset({"number": row.pop("number")})

    played = stage(Takes)
    assert played.play("5").metrics["won"] == 1
    assert played.prompts[0].row["number"] == 5


def test_rewards_follow_their_turns_and_a_group_shares_its_seed():
    played = stage(Guess, options={"log": (log := Log())})
    episode = played.play("3", "5")
    texts = ["What is it?\n\nGuess my number.", "3", "No.", "5"]
    assert [message["content"] for message in episode.messages] == texts
    assert played.contexts == [rendered(episode.messages[:1]), rendered(episode.messages[:3])]
    assert rewards(episode) == [(2, -0.5), (4, 1)] and len(episode.trajectories) == 1
    assert (episode.finish_reason, episode.metrics) == ("stop", {"won": 1, "turns": 2})
    other = played.policy(["5"])
    other.seed = 1
    played.run(played.agent(played.prompts[0], other))
    assert log.entries == [log.entries[0], "closed"] * 2


@pytest.mark.parametrize(("history", "count"), [("template", 3), ("append", 1)])
def test_a_template_that_drops_earlier_reasoning(history, count):
    played = stage(User, "qwen3", history=history)
    episode = played.play(*(f"<think>\nSecret.\n</think>\n\n{word}" for word in ("A", "B", "Because")))
    assert len(episode.trajectories) == count and episode.messages[2]["content"] == "Why A?"
    if history == "template":
        assert played.contexts == [rendered(episode.messages[:n]) for n in (1, 3, 5)]
    assert played.contexts[2].count("Secret") == (2 if history == "append" else 0)
    assert played.contexts[2].endswith("B<|im_end|>\n<|im_start|>user\nWhy B?<|im_end|>\n<|im_start|>assistant\n")


def test_a_turn_that_is_cut_off_gets_the_templates_ending_untrained():
    played = stage(Guess, max_tokens_per_turn=2, max_turns=2)
    episode = played.play("1234")
    assert played.contexts[1] == rendered(episode.messages[:3]) and episode.trajectories[0].trained.sum() == 4
    assert episode.finish_reason == stage(Guess).play("quit").finish_reason == "length"


def test_an_environment_that_hangs_fails_its_episode_and_a_wrong_one_the_run():
    class Wrong(User):
        def step(self, action):
            return "done"

    with pytest.raises(TimeoutError, match=r"within 0\.3 seconds"):
        stage(Guess, timeout_s=0.3).play("hang")
    with pytest.raises(UsageError, match="step must return"):
        stage(Wrong).play("a")
    with pytest.raises(UsageError, match="with reset and step"):
        stage(Log)
