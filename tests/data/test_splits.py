import json

import datasets
import pytest

from rlcore import UsageError
from rlcore.config import DataConfig, ModelConfig
from rlcore.config.recipes import word_problems
from rlcore.data.demonstrations import load_demonstrations
from rlcore.data.preferences import load_preferences
from rlcore.data.prompts import load_prompts
from rlcore.data.splits import without_overlap
from rlcore.model import Model
from rlcore.testing import tiny_model
from rlcore.trainer import preparing

ROWS = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def trained(folder):
    """Returns the rows that are left to train on."""
    model = Model.open(ModelConfig(folder))

    def trained(train, val, overlap="error", load=load_prompts):
        data = DataConfig(train, val, val_overlap=overlap)
        kept = without_overlap(load("train", data, model), load("val", data, model), data)
        return [getattr(each, "prompt", each).row for each in kept]

    return trained


def jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize("recipe", ["grpo", "sft"])
def test_run_refuses_drops_or_keeps_validation_rows(folder, tmp_path, caplog, recipe):
    def prepare(**more):
        files = {"data.train_files": jsonl(tmp_path / "a.jsonl", ROWS)}
        files["data.val_files"] = jsonl(tmp_path / "b.jsonl", [{"question": "Well?", "answer": "No"}, ROWS[2]])
        reward = {"reward.function": "exact"} if recipe == "grpo" else {}
        settings = {"model.path": folder, "trainer.output_dir": str(tmp_path / "run")} | files | reward | more
        return preparing.prepare(recipe, settings, training=True).extent.rows

    with pytest.raises(UsageError, match=r"1 of 4 .*a.jsonl, line 3, which is .*b.jsonl, line 2.*val_overlap=drop"):
        prepare()
    assert prepare(**{"data.val_overlap": "keep"}) == 4
    assert prepare(**{"data.val_overlap": "drop"}) == 3
    assert "are left out of training" in caplog.text


def test_same_files_or_rows_may_be_given_for_both(trained, tmp_path):
    file, other = jsonl(tmp_path / "a.jsonl", ROWS[:2]), jsonl(tmp_path / "b.jsonl", ROWS[2:])
    for overlap in ("error", "drop"):
        assert trained(ROWS, ROWS, overlap) == ROWS
        assert trained(file, [tmp_path / ".." / tmp_path.name / "a.jsonl"], overlap) == ROWS[:2]
    assert trained([file, other], file) == ROWS
    assert trained([file, other], file, "drop") == ROWS[2:]


def test_validation_file_that_a_glob_takes_in_or_a_copy_is_refused(trained, tmp_path):
    file, _ = jsonl(tmp_path / "a.jsonl", ROWS[:2]), jsonl(tmp_path / "b.jsonl", ROWS[2:])
    with pytest.raises(UsageError, match="2 of 4 training rows"):
        trained(str(tmp_path / "*.jsonl"), file)
    with pytest.raises(UsageError, match=r"2 of 2 training rows .* Validate on other rows"):
        trained(jsonl(tmp_path / "copy.jsonl", ROWS[:2]), file, "drop")


def test_one_name_for_two_splits_is_checked(trained, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS[:3]), "test": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.raises(UsageError, match=r"\(train\), row 3, which is .* \(test\), row 1"):
        trained(str(tmp_path), str(tmp_path))


@pytest.mark.parametrize("copies", [1, 2])
def test_row_numbers_and_formats_do_not_hide_an_overlap(trained, copies):
    train = [row | {"extra_info": {"split": "train", "index": index}} for index, row in enumerate(ROWS * copies)]
    val = [ROWS[0] | {"answer": 1, "extra_info": {"split": "test", "index": 99}, "level": "easy"}]
    assert trained(train, val, "drop") == [row for row in train if row["answer"] != "1"]


@pytest.mark.parametrize(
    "task",
    [
        lambda number: {"seed": number},
        lambda number: {"id": number},
        lambda number: {"answer": number},
        lambda number: {"answer": "win", "extra_info": {"env": {"seed": number}}},
    ],
)
def test_equal_prompts_with_other_tasks_do_not_overlap(trained, task):
    rows = [{"question": "Play."} | task(number) for number in range(5)]
    assert trained(rows[:3], rows[3:]) == rows[:3]
    assert trained(rows[:3], rows[2:], "drop") == rows[:2]


def test_demonstrations_and_pairs_are_compared_whole(trained):
    val = [ROWS[0] | {"answer": "One."}, ROWS[1]]
    assert trained(ROWS, val, "drop", load_demonstrations) == [ROWS[0], *ROWS[2:]]
    pairs = [{"question": "Q", "chosen": "a", "rejected": rejected} for rejected in "bcd"]
    assert trained(pairs[:2], pairs[1:], "drop", load_preferences) == pairs[:1]


def test_quickstart_validates_on_other_rows(trained):
    assert len(trained(word_problems.train(), word_problems.validation())) == 2000


@pytest.mark.parametrize("load", [load_prompts, load_demonstrations])
def test_white_space_does_not_hide_an_overlap(trained, load):
    val = [{name: f"{value} " for name, value in ROWS[0].items()}, ROWS[1] | {"question": "What is  1 + 1?\r\n"}]
    assert trained(ROWS, val, "drop", load) == ROWS[2:]


@pytest.mark.parametrize("name", ["held_out", "held-out", "HoldOut", "tests", "validate"])
def test_file_named_for_a_held_out_split_is_refused(trained, tmp_path, name):
    jsonl(tmp_path / "train.jsonl", ROWS[:1])
    jsonl(tmp_path / f"{name}.jsonl", ROWS[1:2])
    with pytest.raises(UsageError, match="spans several splits"):
        trained(str(tmp_path), ROWS[2:])


@pytest.mark.parametrize("load", [load_prompts, load_demonstrations])
def test_rows_marked_as_held_out_are_refused_unless_their_file_is_named_so(trained, tmp_path, load):
    test = [ROWS[0] | {"split": "test"}]
    for rows in (test, [ROWS[1] | {"split": "train"}, *test], [ROWS[1], ROWS[0] | {"extra_info": {"split": "dev"}}]):
        with pytest.raises(UsageError, match=r"held-out split .*ignore_columns=\[(extra_info.)?split\]"):
            trained(rows, ROWS[2:], load=load)
    assert trained(jsonl(tmp_path / "test.jsonl", test), ROWS[2:], load=load) == test
