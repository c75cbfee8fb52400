import csv
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from rlcore import UsageError
from rlcore.config import DataConfig, ModelConfig
from rlcore.data.prompts import load_prompts
from rlcore.model import Model
from rlcore.testing import tiny_model

ROWS = [{"question": 'Is "a, b"\nnaïve?', "answer": "007"}, {"question": "2 + 2?", "answer": "4"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def load(folder):
    """Returns prompts, each with its tokens as text."""

    def load(files, **settings):
        model = Model.open(ModelConfig(str(folder)))
        prompts = load_prompts("train", DataConfig(files, **settings), model)
        return prompts, [model.tokenizer.decode(prompt.token_ids) for prompt in prompts]

    return load


def write(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix:
        path.write_text(json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    else:
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(path)
    return str(path)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "saved"])
def test_every_format_gives_the_same_prompts(tmp_path, load, name):
    prompts, texts = load(write(tmp_path / name, ROWS))
    assert texts == [f"<s>user: {row['question']}</s>\nassistant: " for row in ROWS]
    assert [prompt.answer for prompt in prompts] == ["007", "4"]


def test_data_set_in_the_hubs_layout_gives_the_chosen_subset_and_split(tmp_path, load):
    (tmp_path / "main").mkdir()
    for split, rows in (("train", ROWS), ("test", ROWS[1:])):
        write(tmp_path / "main" / f"{split}.parquet", rows)
    files = [{"split": split, "path": f"main/{split}.parquet"} for split in ("train", "test")]
    (tmp_path / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---"
    )
    assert [p.answer for p in load({"path": str(tmp_path), "name": "main", "split": "test"})[0]] == ["4"]


def test_verls_columns(tmp_path, load):
    row = {"prompt": user("Q"), "data_source": "s", "reward_model": {"ground_truth": "9"}, "extra_info": {"index": 3}}
    (prompt,), _ = load(write(tmp_path / "a.parquet", [row]))
    assert (prompt.data_source, prompt.answer, prompt.row["extra_info"]) == ("s", "9", {"index": 3})


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "The sky is"}, "<s>The sky is"),
        ({"prompt": "<s>The sky is"}, "<s>The sky is"),
        ({"prompt": user("Q")}, "<s>user: Q</s>\nassistant: "),
        ({"messages": [*user("Q"), {"role": "assistant", "content": "A"}]}, "<s>user: Q</s>\nassistant: "),
    ],
)
def test_trls_formats_each_begin_with_exactly_one_bos(load, row, text):
    assert load([row], prompt_format="plain")[1] == [text]


def test_system_prompt_and_template(load):
    _, texts = load(
        [{"problem": "{x}", "unit": "cm"}], system_prompt="S", prompt_template=r"{prompt} in {unit}, \boxed{a}"
    )
    assert texts == ["<s>system: S</s>\nuser: {x} in cm, \\boxed{a}</s>\nassistant: "]


def tool(parameter):
    return [{"type": "function", "function": {"name": "f", "parameters": {parameter: {"type": "string"}}}}]


def test_tools_borrow_no_null_keys_from_other_rows(tmp_path, load):
    rows = [{"prompt": user("Q"), "tools": tool(parameter)} for parameter in ("city", "date")]
    texts = load(write(tmp_path / "a.parquet", rows))[1]
    assert texts == load(write(tmp_path / "a.jsonl", rows))[1]
    assert "city" in texts[0]
    assert "date" not in texts[0]


def test_prompt_that_is_too_long_only_with_its_tools_is_caught(load):
    rows = [{"prompt": user("Q")}, {"prompt": user("Q"), "tools": tool("city")}]
    with pytest.raises(UsageError, match=r"1 of 2 prompts .* exceed 40 tokens \(first data.train_files, row 2"):
        load(rows, max_prompt_length=40, truncation="error")


@pytest.mark.parametrize(
    ("truncation", "texts"), [("drop", ["<s>ab"]), ("left", ["<s>ab", "defg"]), ("right", ["<s>ab", "<s>abc"])]
)
def test_overlong_prompts_are_counted(load, caplog, truncation, texts):
    rows = [{"prompt": "ab"}, {"prompt": "abcdefg"}]
    assert load(rows, max_prompt_length=4, truncation=truncation, prompt_format="plain")[1] == texts
    assert "1 of 2 prompts" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": null}', "a.jsonl, line 2: prompt must be text"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": [{"role": "user"}]}', "line 2: each message"),
        ("a.jsonl", b'{"prompt": "a"}\n3', "line 2 is not an object"),
        ("a.jsonl", b'{"text": "a"}', "Set data.prompt_key to one of its columns: 'text'"),
        ("a.jsonl", b"", "holds no rows"),
        ("a.csv", b'prompt,answer\n"two\nlines",1\na,b,c', "a.csv, line 4 has 3 cells"),
        ("a.parquet", b"PAR1", "not a readable parquet file"),
        ("a.txt", b"a", "no known format"),
    ],
)
def test_bad_row_is_named_by_file_and_line(tmp_path, load, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=words):
        load(str(tmp_path / name), prompt_format="chat")


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps, repr])
def test_answer_is_the_text_of_a_closing_assistant_message(load, spell):
    reply = [{"role": "assistant", "content": "4"}]
    for row in ({"prompt": spell(user("Q")), "completion": spell(reply)}, {"messages": spell(user("Q") + reply)}):
        (prompt,), texts = load([row | {"path": "a column like any other"}])
        assert (prompt.answer, texts) == ("4", ["<s>user: Q</s>\nassistant: "])


def test_nulls_in_extra_info_reach_the_reward(tmp_path, load):
    rows = [{"question": "Q", "extra_info": {"hint": hint}} for hint in ("h", None)]
    assert [prompt.row for prompt in load(write(tmp_path / "a.parquet", rows))[0]] == rows


def test_image_is_refused(load):
    with pytest.raises(UsageError, match=r"row 1: .* image"):
        load([{"prompt": user([{"type": "image"}, {"type": "text", "text": "Q"}])}])


@pytest.mark.parametrize("path", ["HuggingFaceTB/SmolLM2-135M-Instruct", None])
def test_many_rows_get_the_tokens_that_transformers_gives_each(tmp_path, path):
    model = Model.open(ModelConfig(path or str(tiny_model(tmp_path))))
    rows = [{"question": f"{' ' * (number % 3)}Wörd {number}\n" * (number % 5 + 1)} for number in range(5000)]
    for prompt in load_prompts("train", DataConfig(rows, system_prompt="Be brief. "), model)[::7]:
        expected = model.tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True)["input_ids"]
        assert prompt.token_ids.tolist() == expected


def test_rows_keep_their_own_options_and_the_one_that_a_template_refuses_is_named(load):
    template = (
        "{% if messages[0].content == 'b' %}{{ raise_exception('no b') }}{% endif %}{{ messages[0].content ~ end }}"
    )
    rows = [{"question": "a", "chat_template_kwargs": {"end": end}} for end in "?!"]
    assert load(rows, chat_template=template)[1] == ["a?", "a!"]
    with pytest.raises(UsageError, match=r"row 2.*no b"):
        load([{"question": text} for text in "abc"], chat_template=template)


def test_plain_text_under_prompt_is_refused_until_its_format_is_known_unless_it_is_rendered(load):
    with pytest.raises(UsageError, match=r"prompt_format=chat .* data.prompt_format=plain"):
        load([{"prompt": "Q"}])
    rendered = "<s>user: Q</s>\nassistant: "
    assert load([{"prompt": "Q"}], prompt_format="chat")[1] == [rendered]
    for column in ("prompt", "question"):
        assert load([{column: rendered}])[1] == [rendered]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "question": "Q", "answer": "A"},
        {"system_prompt": "S", "prompt": "Q", "answer": "A"},
        {"system": "S", "instruction": "Q", "input": "", "output": "A"},
        {"prompt": [{"role": "developer", "content": [{"type": "text", "text": "S"}]}, *user("Q")], "answer": "A"},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_formats_that_people_have_give_one_prompt_and_answer(load, row):
    (prompt,), texts = load([row], system_prompt="For rows without one")
    assert (texts, prompt.answer) == (["<s>system: S</s>\nuser: Q</s>\nassistant: "], "A")


def test_answers_that_pandas_wrote_to_a_csv_file_are_those_of_json(tmp_path, load):
    (tmp_path / "a.csv").write_text("question,answer\nCapital?,\"['Paris', 'paris']\"\nSum?,42.0\nAgent?,007\n")
    assert [prompt.answer for prompt in load(str(tmp_path / "a.csv"))[0]] == [["Paris", "paris"], 42, "007"]
