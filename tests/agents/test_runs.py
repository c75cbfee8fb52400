"""Whole runs of a tiny model, whose answer is a digit that only a tool knows."""

import statistics

import pytest
from runs import as_arguments, finish, lines, python, start
from scripted import says
from transformers import AutoTokenizer

import rlcore
from rlcore.testing import tiny_model

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'  # one token
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
DIGITS = "01234567"
ROWS = [{"question": "?", "answer": d, "tools_kwargs": {"look": {"create_kwargs": {"digit": d}}}} for d in DIGITS]
QUIET = {"trainer.save_freq": 0, "trainer.test_freq": 0, "trainer.logger": []}


def look(*, digit: str) -> str:
    return digit


async def with_client(client, messages, row):
    for _ in range(2):
        reply = (await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages += [
            reply,
            *({"role": "tool", "tool_call_id": c.id, "content": row["answer"]} for c in reply.tool_calls),
        ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Taught to guess four times in five, and otherwise to look."""
    folder = tmp_path_factory.mktemp("model")
    base = tiny_model(folder / "base", vocab_size=259, num_hidden_layers=1, tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([CALL])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(base)
    rows = []
    for digit in DIGITS:
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": digit}
        looks = [{"role": "assistant", "content": CALL}, {"role": "tool", "content": digit}]
        rows += [{"messages": [question, *steps, answer], "tools": TOOLS} for steps in ([], [], [], [], looks)]
    settings = {"model.path": base, "data.train_files": rows, "data.train_batch_size": 40, "optim.lr": 0.01}
    return rlcore.run(
        "sft", settings | QUIET | {"trainer.total_steps": 200, "trainer.output_dir": folder / "run"}
    ).model_path


@pytest.fixture
def task(model, tmp_path):
    data = {"data.train_files": ROWS, "data.train_batch_size": 8, "reward.function": "exact"}
    return {"model.path": model, "rollout.max_new_tokens": 6, "trainer.output_dir": tmp_path / "run"} | data | QUIET


@pytest.mark.parametrize(
    "agent", [{"name": "tool", "tools": [look], "max_turns": 2}, {"name": "openai", "function": with_client}]
)
def test_learns_to_call_the_tool_that_knows_the_answer(task, agent):
    steps = rlcore.run("grpo", task | {"agent": agent, "optim.lr": 1e-3, "trainer.total_steps": 16}).metrics
    first, last = steps[0], {key: statistics.mean(step[key] for step in steps[-3:]) for key in steps[-1]}
    print({key: (first[key], last[key]) for key in ("reward/mean", "agent/tool_calls", "logprob_gap/mean")})
    assert first["reward/mean"] < 0.5 and first["agent/tool_calls"] < 0.4
    assert last["reward/mean"] > 0.9 and last["agent/tool_calls"] > 0.9
    assert max(step["logprob_gap/mean"] for step in steps) < 1e-4


class Referee:
    def reset(self):
        pass

    def step(self, action):
        return "No", float(action == "3"), action == "3"


def test_learns_from_an_environments_rewards_alone(task):
    agent = {"name": "environment", "environment": Referee, "max_turns": 1}
    task.pop("reward.function")
    steps = rlcore.run("grpo", task | {"agent": agent, "optim.lr": 2e-3, "trainer.total_steps": 10}).metrics
    assert steps[0]["reward/mean"] < 0.3 and steps[-1]["reward/mean"] > 0.8


def test_a_run_outlasts_a_tool_that_hangs_or_raises_and_its_process_ends(task, tmp_path):
    (tmp_path / "faulty.py").write_text("""
import threading

def look(*, digit: str) -> str:
    if digit in "012":
        threading.Event().wait()
    return str(int(digit) // (digit not in "345"))
""")
    agent = {"agent": "tool", "agent.tools": f"{tmp_path}/faulty.py:look", "agent.tool_timeout_s": 0.5}
    settings = task | agent | {"trainer.total_steps": 2, "algorithm.max_staleness": 1}
    status, output = finish(start(python("-m", "rlcore", "run", "grpo", *as_arguments(settings))), 200)
    assert status == 0 and "ZeroDivisionError" in output and "tool_timeout_s" in output, output
    steps = lines(tmp_path / "run/metrics.jsonl")
    assert len(steps) == 2 and not any(step["reward/failed"] for step in steps)
    assert all(step["agent/tool_timeouts"] and step["agent/tool_errors"] for step in steps)


def test_the_recipe_retool_runs_the_models_code(task):
    call = '<tool_call>{"name": "code_interpreter", "arguments": {"code": "6 * 7"}}</tool_call>'
    settings = says(call) | {"data.train_files": [{"question": "?", "answer": "2"}], "trainer.total_steps": 1}
    settings |= {"model.max_length": 2048, "rollout.n": 2, "agent.max_turns": 2}
    task.pop("reward.function")
    result = rlcore.run("retool", task | settings)
    samples = [sample for file in result.output_dir.glob("samples/*") for sample in lines(file)]
    outputs = [each["content"] for sample in samples for each in sample["messages"] if each["role"] == "tool"]
    assert outputs and set(outputs) == {"42"} and not result.metrics[0]["agent/tool_errors"]
