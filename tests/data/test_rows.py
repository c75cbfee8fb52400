"""All that a row holds reaches the context once or is refused by name, and nothing marked as untrained is trained."""

import csv
import json

import pytest
from chats import TEMPLATES, model, text, trained_turns

from rlcore import UsageError
from rlcore.config import DataConfig
from rlcore.data.prompts import load_prompts

NAN = float("nan")
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.note }}"
    "<|im_end|>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


def user(content="Q", **fields):
    return {"role": "user", "content": content, **fields}


def reply(content="A", **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def qa(**columns):
    return {"question": "Q", "answer": "A", **columns}


def shown(rows, template=TEMPLATE, **settings):
    """The first row's last turn, with the trained part after a bar, and the number of trained turns."""
    turns = trained_turns([rows] if isinstance(rows, dict) else rows, template, **settings)[0]
    prompt, ids = max(turns, key=lambda turn: len(turn[0]))
    return f"{text(prompt)}|{text(ids)}".replace("<|im_end|>", ""), len(turns)


def sampled(rows, **settings):
    return load_prompts("train", DataConfig(rows, chat_template=TEMPLATE, **settings), model())


def as_csv(path, row):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    return str(path)


@pytest.mark.parametrize(
    "records",
    [
        [{"value": 3, "unit": "kg"}],
        [{"from": "Paris", "to": "Rome"}],
        [{"role": "engineer", "name": "Bo"}],
        [{"role": "user", "name": "Bo"}],
        [user("Hi"), reply("Yo")],
        [reply("Yo")],
    ],
)
def test_answer_that_is_json_stays_text(records, tmp_path):
    row = {"instruction": "Q", "output": json.dumps(records)}
    for rows in ([row], as_csv(tmp_path / "a.csv", row)):
        assert shown(rows)[0] == f"[user]Q[assistant]|{row['output']}"
        assert sampled(rows)[0].answer == row["output"]


EARLIER = "[user]P[assistant]B[user]Q[assistant]|A"
THOUGHT = "[user]Q[assistant]|<think>\nHm\n</think>\n\nA"
PLAIN = "[user]Q[assistant]|A"
READ = [
    (chat(user("P"), reply("B"), user(), response="A"), EARLIER),
    ({"conversations": [{"from": "human", "value": "Q"}], "answer": "A"}, PLAIN),
    (chat(user(), reply(), answer="7", text="A rendering"), PLAIN),
    ({"question": "Q", "completion": json.dumps([user(), reply()])}, PLAIN),
    ({"query": "Q", "response": "A", "history": [["P", "B"]]}, EARLIER),
    (qa(chat_history=json.dumps([user("P"), reply("B")])), EARLIER),
    (qa(system_message="S"), f"[system]S{PLAIN}"),
    (chat(user(), reply("", refusal="A")), PLAIN),
    (chat(user(), reply(), reasoning="Hm"), THOUGHT),
    (chat(user(), reply(), reasoning="off"), PLAIN),
    (chat(user(), reply(reasoning_details=[{"type": "reasoning.text", "text": "Hm"}])), THOUGHT),
    (chat(user(), reply(reasoning="Hm", reasoning_details=[{"text": "Hm"}, {"data": "gAAA"}])), THOUGHT),
    (chat(user("", note="Q"), reply()), PLAIN),
    (chat(user(country="New Zealand", turn_identifier="7", toxic=False), reply(finish_reason="stop")), PLAIN),
    (qa(id="x", source="web", category="a b", context_length=9, max_input=9, correct_option="B", split="train"), PLAIN),
    (qa(text="### Question: Q ### Answer: A", label=3), PLAIN),
    ({"instruction": "Q", "input": NAN, "system": NAN, "output": "A"}, PLAIN),
    (qa(question="Q A)1 B)1.5", options=["A)1", "B)1.5"]), "[user]Q A)1 B)1.5[assistant]|A"),
    (qa(question="Q A) + B) -", choices=["+", "-"]), "[user]Q A) + B) -[assistant]|A"),
    *(
        (chat(user("P"), reply("B", **{key: value}), user(), reply()), EARLIER)
        for key, value in {
            "loss_mask": 0,
            "step_loss_mask": 0,
            "label": False,
            "train": "false",
            "masked": True,
        }.items()
    ),
]


@pytest.mark.parametrize(("row", "expected"), READ)
def test_row_is_read_whole_and_only_its_last_turn_is_trained(row, expected):
    assert shown(row) == (expected, 1)


def test_arguments_under_input_are_trained():
    row = chat(user(), reply("", tool_calls=[{"name": "f", "input": {"city": "Paris"}}]))
    assert '{"name": "f", "arguments": {"city": "Paris"}}' in shown(row, "qwen2_5")[0].rpartition("|")[2]


@pytest.mark.parametrize(
    "columns",
    [
        {"instruction": "Answer in French."},
        {"text": "Tom has a red car."},
        {"schema": "CREATE TABLE u"},
        {"sql_context": "CREATE TABLE u"},
        {"passageText": "Tom has a red car."},
        {"history": "Asthma since 2001"},
        {"A": "cat", "B": "dog", "C": "eel"},
        {"opa": "cat", "opb": "dog"},
        {"choices": ["+", "-"]},
        {"choices": ["1", "2"], "question": "Which of 1, 2 is even?"},
        {"A": 1, "B": 2, "C": 3, "D": 4, "question": "Which of 1, 2, 3, 4 is least?"},
        {"choices": '["1", "2"]', "question": "Which of 1, 2 is even?"},
        {"system_prompt": "Be brief.", "system": "Be kind."},
        {"Complex_CoT": "Because."},
    ],
)
def test_column_that_the_model_would_not_see_is_refused_until_it_is_ignored(columns):
    with pytest.raises(UsageError, match=f"row 1: the model would not see the column {next(iter(columns))}"):
        shown(qa(**columns))
    assert shown(qa(**columns), ignore_columns=[name for name in columns if name != "question"])[0].endswith("|A")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (chat(user(functions='[{"name": "f"}]'), reply()), "message 1 has the key functions"),
        (chat(user(), reply(None, function_calls="f(a=1)")), "message 2 has the key function_calls"),
        (chat(user(), reply("A", refusal="No")), "has the key refusal"),
        (chat(user(), reply(train_on_turn=False)), "has the key train_on_turn"),
        (chat(user(), reply(tool_calls=[{"name": "f", "kwargs": {"a": 1}}])), "has the key kwargs"),
        (chat(user(), reply(), user(), reply(), reasoning="Hm"), "several trained turns"),
        (chat(user(), reply(NAN)), "needs a role and a content"),
        ([qa(), qa(answer=NAN)], "row 2: answer is empty"),
        (qa(answer=NAN), "answer is empty in every row"),
        ([qa(label=1), qa(label=-1)], "row 2: its label is -1"),
        (chat(user(), reply(), kto_tag=False), "its kto_tag is False"),
        (qa(loss_mask=0), "its loss_mask is 0"),
        (qa(question='[{"role": "user", "content": "Q"'), "not valid JSON"),
    ],
)
def test_row_that_would_lose_or_wrongly_train_something_is_refused(rows, words):
    with pytest.raises(UsageError, match=words):
        shown(rows)


def test_key_of_a_message_can_be_ignored():
    assert shown(chat(user(hint="Think"), reply()), ignore_columns=["hint"]) == (PLAIN, 1)


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gemma3", "gemma4", "gptoss"])
@pytest.mark.parametrize("is_complete", [True, False])
def test_hermes_row_has_each_schema_and_result_once(template, is_complete):
    function = {"name": "look_up", "description": 'Finds "zed".', "parameters": {"properties": {"city": {}}}}
    listed = json.dumps([function if is_complete else {"name": "look_up"}])
    turns = {
        "system": f"Tools are in <tools></tools> tags. <tools>{listed}</tools>",
        "human": "Q",
        "gpt": '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call>',
        "tool": "<tool_response>\nzedOne\n</tool_response>\n<tool_response>\nzedTwo\n</tool_response>",
        "assistant": "A",
    }
    row = {"conversations": [{"from": role, "value": value} for role, value in turns.items()], "tools": [function]}
    whole = shown(row, template)[0]
    assert [whole.count(word) for word in ("Finds", "look_up", "zedOne", "zedTwo")] == [1, 2, 1, 1]
    assert whole.count("<tool_response>") <= 2


def test_greeting_and_mentioned_tags_are_kept_under_every_template():
    answer = "Write <think> and </think> around it."
    for template in TEMPLATES:
        turns = trained_turns([chat(reply("zedHello"), user(), reply(answer))], template)[0]
        assert [(text(prompt).count("zedHello"), text(ids).count(answer)) for prompt, ids in turns] == [(1, 1)], (
            template
        )


def test_rows_own_enable_thinking_must_be_what_the_template_gets():
    row, template = qa(enable_thinking=False), "{{ enable_thinking }}" + TEMPLATE
    assert shown(row) == shown(qa())
    with pytest.raises(UsageError, match=r"chat_template_kwargs\.enable_thinking=false"):
        shown(row, template)
    assert shown(row, template, chat_template_kwargs={"enable_thinking": False})[0].startswith("False")
