"""Warnings, limits and secrets."""

import json
from dataclasses import dataclass

import pytest
import scenarios
import torch
from runs import as_arguments

import rlcore
from rlcore.builtin.losses import Clipped
from rlcore.cli import main
from rlcore.config import compose
from rlcore.runtime.redaction import HIDDEN, hidden
from rlcore.trainer.recording.health import Health
from rlcore_fsdp.native.rollout import NativeRollout

HEALTHY = {"reward/mean": 0.5, "reward/std": 0.5, "groups/uniform": 0.3, "response/truncated": 0.1, "entropy": 1.0}
HEALTHY |= {"reward/failed": 0, "episodes/count": 64, "logprob_gap/mean": 0.005, "perf/rollout_idle": 0.5}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"groups/uniform": 1}, "equal rewards"),
        ({"response/truncated": 0.7}, "70% of episodes ran out of tokens"),
        ({"entropy": 0.05}, "entropy has collapsed from 1 to 0.05"),
        ({"reward/failed": 16}, "25% of episodes got no score"),
        ({"logprob_gap/mean": 0.05}, "drifting apart"),
    ],
)
def test_symptom_that_lasts_is_warned_of_once(change, words, caplog):
    health = Health(compose("grpo", ["model.path=m"]))
    for step, is_ill in enumerate([1, 1, 0, 1, 1, 1, 1, 1], 1):
        health.observe(step, HEALTHY | (change if is_ill else {}), HEALTHY)
    (message,) = caplog.messages
    assert message.startswith("Step 6: ")
    assert words in message


def test_run_with_equal_rewards_says_so(settings, caplog):
    rlcore.run("grpo", settings | {"reward.function": "exact", "reward.workers": 0, "trainer.total_steps": 3})
    assert "Step 3: each prompt's episodes have equal rewards (mean 0)" in caplog.text


def test_out_of_memory_names_the_key_to_change(settings):
    @dataclass
    class Greedy(Clipped):
        def __call__(self, tokens):
            return torch.empty(2**60, dtype=torch.uint8)

    @dataclass
    class Hoarding(NativeRollout):
        async def generate(self, request):
            return torch.empty(2**60, dtype=torch.uint8)

    for part, key in (
        ({"loss": Greedy}, "engine.max_tokens_per_micro_batch"),
        ({"rollout": Hoarding}, "memory_fraction"),
    ):
        with pytest.raises(rlcore.RunError, match=f"Memory ran out .* Lower .*{key}"):
            rlcore.run("grpo", settings | part)


def test_secrets_reach_no_file_and_no_output(tmp_path, monkeypatch, capsys, caplog):
    secrets = ["from-the-environment", "typed-on-the-command-line", "in-a-url"]
    monkeypatch.setenv("SERVICE_API_KEY", secrets[0])
    (tmp_path / "own.py").write_text(
        "import os\nfrom dataclasses import dataclass\nfrom rlcore.builtin.agents import SingleTurn\n"
        "@dataclass\nclass Agent(SingleTurn):\n    login: str = ''\n    api_key: str = ''\n    url: str = ''\n"
        "def reward(solution_str, password):\n"
        "    assert len(solution_str) % 2, os.environ['SERVICE_API_KEY'] + password\n    return len(solution_str)\n"
    )
    settings = scenarios.grpo(tmp_path) | {
        "agent": f"{tmp_path}/own.py:Agent",
        "agent.login": "${oc.env:SERVICE_API_KEY}",
    }
    settings |= {"agent.api_key": secrets[1], "agent.url": f"http://me:{secrets[2]}@127.0.0.1/"}
    settings |= {"reward.function": f"{tmp_path}/own.py:reward", "reward.kwargs.password": secrets[1]}
    assert (
        main(
            [
                "run",
                "grpo",
                *as_arguments(settings),
                "trainer.save_freq=2",
                "trainer.save_episodes=true",
                "trainer.total_steps=2",
            ]
        )
        == 0
    )
    assert main(["report", str(tmp_path / "run")]) == 0
    assert "AssertionError" in caplog.text
    files = [file.read_text(errors="replace") for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not [secret for secret in secrets for text in (*files, caplog.text, *capsys.readouterr()) if secret in text]

    with pytest.raises(rlcore.UsageError, match=r"agent.api_key held a secret"):
        compose(tmp_path / "run/config.yaml")
    again = compose(tmp_path / "run/config.yaml", ["agent.api_key=k", "agent.url=u", "reward.kwargs.password=p"])
    assert again.components.agent.login == secrets[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"question": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 2 is nested too deeply, above 100 levels"),
        ('{"question": "a", "x": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 2 is nested too deeply"),
        (json.dumps({"question": "word " * 10**6}), "exceed 1023 tokens"),
    ],
    ids=["deep", "very deep", "long"],
)
def test_row_beyond_the_limits_is_refused(tmp_path, capsys, row, message):
    settings = scenarios.grpo(tmp_path) | {"data.truncation": "error"}
    (tmp_path / "rows.jsonl").write_text(f'{{"question": "fine"}}\n{row}\n')
    assert main(["check", "grpo", *as_arguments(settings)]) == 2
    assert message in capsys.readouterr().err


def test_yaml_whose_aliases_stand_for_billions_of_values_is_refused(tmp_path):
    levels = [f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '0'] * 10)}]" for n in range(10)]
    (tmp_path / "r.yaml").write_text("\n".join(["data:", *levels]))
    with pytest.raises(rlcore.UsageError, match="above 1,000,000 values"):
        compose(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Report,\n,\nquestion,answer\nWell?,4\n", "above the header"),
        ("question,answer\n,4\n", "is empty"),
    ],
)
def test_table_with_a_title_or_an_empty_column_gets_the_cause(tmp_path, capsys, text, cause):
    (tmp_path / "rows.csv").write_text(text)
    assert (
        main(["check", "grpo", *as_arguments(scenarios.grpo(tmp_path)), f"data.train_files={tmp_path}/rows.csv"]) == 2
    )
    assert cause in capsys.readouterr().err


def test_secrets_are_told_from_ordinary_settings():
    key = "a81Bc7d9e0F1g2h3i4J5"
    secrets = {"X-Auth-Token": "short", "judge_token": key, "openai_key": key, "password": 9876543210}
    assert hidden("kwargs", secrets | {"api_keys": ["a"]}) == dict.fromkeys(secrets, HIDDEN) | {"api_keys": [HIDDEN]}
    ordinary = {"prompt_key": "extra_info.question_2", "eos_token": "<|end_of_turn_1234|>", "max_new_tokens": 512}
    ordinary |= {"name": "sk-learn-baseline-grpo-run-1", "text": "See ?sort_key=date", "api_key": "${oc.env:KEY}"}
    assert hidden("kwargs", ordinary) == ordinary
