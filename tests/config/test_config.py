import math

import pytest

from rlcore import UsageError
from rlcore.cli import main
from rlcore.config import OptimConfig, compose
from rlcore.config.recipe import write_recipe
from rlcore.config.recipes import shipped_recipes
from rlcore.errors import suggest
from rlcore.session.compatibility import check_combination


def configure(*overrides, recipe="grpo"):
    return compose(recipe, ["model.path=nowhere", *overrides])


@pytest.mark.parametrize(
    ("override", "nearest"),
    [
        ("optim.learning_rat=1", "optim.lr"),
        ("loss.clip_lo=0.1", "loss.clip_low"),
        ("engine.activation_checkpoint=true", "engine.activation_checkpointing"),
        ("trainer.lr=1", "optim.lr"),
        ("optin.lr=1", "optim.lr"),
    ],
)
@pytest.mark.parametrize("where", ["command", "yaml"])
def test_unknown_key_exits_2_with_the_nearest_right_one(tmp_path, capsys, override, nearest, where):
    key, value = override.split("=")
    (tmp_path / "r.yaml").write_text("{}:\n  {}: {}\n".format(*key.split("."), value))
    arguments = ["grpo", override] if where == "command" else [str(tmp_path / "r.yaml")]
    assert main(["run", *arguments, "model.path=./no/such/model"]) == 2
    message = capsys.readouterr().err
    assert f"Unknown key {key}" in message
    assert nearest in message


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rollout.n=0", "rollout.n must be a whole number of 1 or more"),
        ("rollout.n=2.5", "whole number"),
        ("optim.lr=fast", "optim.lr must be a number"),
        ("optim.lr=nan", "optim.lr must be a number"),
        ("optim.betas=[0.9]", "list of 2 items"),
        ("optim.lr_decay_style=cos", "constant or linear or cosine"),
        ("engine.compile=maybe", "true or false"),
        ("loss=cliped", "Did you mean clipped"),
        ("loss=missing.py:Loss", "there is no file"),
        ("optim.lr", "key=value"),
        ("trainer=3", "is a section"),
    ],
)
def test_bad_value_is_explained(override, words):
    with pytest.raises(UsageError, match=words):
        configure(override)


def test_swapped_letters_suggest_the_word_that_has_them():
    assert suggest("gpro", ["grpo", "gspo"]) == "Did you mean grpo?"


def test_setting_written_as_a_flag_is_explained(capsys):
    with pytest.raises(SystemExit):
        main(["run", "grpo", "--model.lora_rank", "16"])
    assert "key=value, without dashes" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["Say 1, 2: {x} ${y} 'z'", "12", "true", "[think]", "a=b #c"])
def test_text_stays_text_also_through_the_saved_config(tmp_path, text):
    config = configure(f"data.system_prompt={text}")
    (tmp_path / "config.yaml").write_text(write_recipe(config, {"rlcore": "0"}))
    assert config.data.system_prompt == text
    assert compose(tmp_path / "config.yaml") == config


def test_recipe_builds_on_defaults_and_overrides_win(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "defaults: [grpo]\nloss: {clip_high: 0.3}\noptim: {lr: 1e-5}\nval: {n: '${rollout.n}'}\n"
    )
    config = configure("rollout.n=3", recipe=tmp_path / "r.yaml")
    assert (config.components.loss.clip_high, config.optim.lr, config.val.n) == (0.3, 1e-5, 3)
    assert configure("loss=cross_entropy", recipe=tmp_path / "r.yaml").names["loss"] == "cross_entropy"


def test_key_set_twice_in_a_recipe_is_refused(tmp_path):
    (tmp_path / "r.yaml").write_text("optim: {lr: 1}\noptim: {eps: 1}\n")
    with pytest.raises(UsageError, match="optim is set twice"):
        configure(recipe=tmp_path / "r.yaml")


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_shipped_recipes_compose_with_the_default_backends(recipe):
    assert configure(recipe=recipe).names["engine"] == "fsdp"


@pytest.mark.parametrize(
    ("override", "words"),
    [("rollout.n=1", "rollout.n to 2 or more"), ("algorithm.mini_batch_size=64", "exceeds data.train_batch_size")],
)
def test_impossible_combination_is_refused_before_the_model_opens(capsys, override, words):
    assert main(["run", "grpo", "model.path=./no/such/model", override]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("style", "decay"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, math.cos(math.pi / 8) ** 2, 0.5, math.sin(math.pi / 8) ** 2]),
    ],
)
def test_schedule_warms_up_then_decays_toward_the_minimum(style, decay):
    optim = OptimConfig(lr=2, lr_warmup_steps=2, lr_decay_style=style, min_lr_ratio=0.1)
    expected = [1, 2, *(0.2 + 1.8 * share for share in decay)]
    assert [optim.lr_at(step, 6) for step in range(1, 7)] == pytest.approx(expected)


def test_stop_strings_on_the_command_line():
    assert configure(r'rollout.stop=["\n", "</a>"]').rollout.stop == ["\n", "</a>"]
    assert configure("rollout.stop=</a>").rollout.stop == ["</a>"]
    with pytest.raises(UsageError, match="Quote its items"):
        configure("rollout.stop=[</a>]")


def test_each_run_imports_its_own_files_neighbours(tmp_path):
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        (folder / "neighbour.py").write_text(f"VALUE = {value}")
        (folder / "loss.py").write_text("import neighbour\nclass Loss:\n    __call__ = value = neighbour.VALUE")
        assert configure(f"loss={folder}/loss.py:Loss").components.loss.value == value


def test_stored_config_finds_the_quickstarts_rows_under_their_earlier_name(tmp_path):
    stored = write_recipe(compose("quickstart"), {"rlcore": "0.1.0"}).replace("rlcore.config.recipes", "rlcore.recipes")
    (tmp_path / "config.yaml").write_text(stored)
    assert compose(tmp_path / "config.yaml").data == compose("quickstart").data


def test_controller_needs_no_gpu_to_choose_one():
    assert check_combination(configure("device=cuda"), training=True) is None


def test_options_that_list_mappings_survive_in_a_stored_config(tmp_path):
    config = configure("agent=tool", 'agent.tools=[{"name": "python", "timeout_s": 5}]')
    (tmp_path / "config.yaml").write_text(write_recipe(config, {}))
    assert compose(tmp_path / "config.yaml").components.agent.tools == [{"name": "python", "timeout_s": 5}]
