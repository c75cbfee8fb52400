import json
import shlex
from pathlib import Path

import pytest
import scenarios
import verl
import yaml
from runs import SUPPORT, lines

from rlcore.cli import main
from rlcore.config import compose
from rlcore.session.compatibility import check_combination
from rlcore_algos.verl.translating import recipe_of, translate

KEYS = SUPPORT.parents[2] / "shared/verl-keys.txt"
BASE = "actor_rollout_ref.model.path=m data.train_files=t.parquet actor_rollout_ref.rollout.n=2"


def verls_defaults(engine=""):
    def leaves(tree, prefix):
        for key, value in tree.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    file = Path(verl.__file__).parent / f"trainer/config/_generated_ppo_{engine}trainer.yaml"
    return dict(leaves(yaml.safe_load(file.read_text()), ""))


def configured(words, folder):
    command = translate(shlex.split(words))
    assert {key: why for key, (verdict, why) in command.fates.items() if verdict == "refused"} == {}
    (folder / "recipe.yaml").write_text(recipe_of(command))
    check_combination(config := compose(folder / "recipe.yaml"), training=True)
    return config


def run_translated(words, folder, capsys):
    assert main(["from-verl", *shlex.split(words), f"trainer.default_local_dir={folder / 'run'}"]) == 0
    (folder / "recipe.yaml").write_text(capsys.readouterr().out)
    assert main(["run", str(folder / "recipe.yaml")]) == 0
    metrics = [line for line in lines(folder / "run/metrics.jsonl") if line["step"]]
    assert [line["grad_norm"] > 0 for line in metrics] == [True, True]
    return metrics


@pytest.mark.parametrize("switches", ["actor_rollout_ref.actor.use_kl_loss=True", "algorithm.use_kl_in_reward=True"])
def test_defaults_are_those_in_verls_own_config(switches):
    """Spelling one of them out changes nothing."""
    words = f"{BASE} {switches} algorithm.kl_ctrl.type=adaptive actor_rollout_ref.model.lora_rank=8".split()
    plain, ours = translate(words), compose("grpo", ["model.path=m"])
    given = {word.partition("=")[0] for word in words} | {"critic.model.path", "data.val_files"}
    for key, value in verls_defaults().items():
        if key not in given and ".turbo_config." not in key and "${" not in str(value) and value != "???":
            for target, own in translate([*words, f"{key}={json.dumps(value)}"]).settings.items():
                if target in plain.settings:
                    assert own == plain.settings[target], key
                elif hasattr(section := getattr(ours, target.split(".")[0], None), name := target.split(".")[1]):
                    assert own == getattr(section, name) or name in ("memory_fraction", "engine"), key


@pytest.mark.skipif(not KEYS.exists(), reason="needs the list of keys in verl's examples")
def test_every_key_of_verls_examples_is_understood():
    defaults = verls_defaults() | verls_defaults("megatron_")
    for count, key in (line.split() for line in KEYS.read_text().splitlines() if not line.startswith("#")):
        is_supervised = count == "-" or key.split(".")[0] in ("model", "optim") or key.endswith("dict_keys")
        is_supervised |= key in ("data.response_key", "data.micro_batch_size_per_gpu")
        base = "verl.trainer.sft_trainer model.path=m data.train_files=t" if is_supervised else BASE
        value = defaults.get(key, "fsdp" if key == "engine.strategy" else 1)
        value = {"data.response_key": "a", "data.response_dict_keys": ["b"], "data.prompt_dict_keys": ["b"]}.get(
            key, value
        )
        value = 1 if "${" in str(value) else value
        engine = ["engine=megatron"] * (is_supervised and "parallel_size" in key and "ulysses" not in key)
        command = translate([*base.split(), *engine, f"{key}={json.dumps(value)}"])
        assert f"#   {key}: " in recipe_of(command)
        assert "no counterpart is known" not in recipe_of(command), key


def test_older_and_newer_spellings_give_one_recipe():
    older = "custom_reward_function.path=r.py custom_reward_function.name=f reward_model.reward_manager=dapo "
    older += "+reward_model.reward_kwargs.overlong_buffer_cfg={enable:True,len:9} "
    older += "critic.model.fsdp_config.param_offload=True "
    older += "actor_rollout_ref.actor.optim.warmup_style=cosine actor_rollout_ref.actor.grad_clip=2"
    newer = (
        "reward.custom_reward_function.path=r.py reward.custom_reward_function.name=f reward.reward_manager.name=dapo "
    )
    newer += "+reward.reward_kwargs.overlong_buffer_cfg.enable=True +reward.reward_kwargs.overlong_buffer_cfg.len=9 "
    newer += "critic.fsdp.param_offload=True actor_rollout_ref.actor.optim.lr_scheduler_type=cosine "
    newer += "actor_rollout_ref.actor.optim.clip_grad=2"
    first, second = (translate(f"{BASE} {words}".split()).settings for words in (older, newer))
    assert first == second
    assert (first["reward.function"], first["reward.overlong_buffer"], first["optim.clip_grad"]) == ("r.py:f", 9, 2)


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("-m recipe.dapo.main_dapo reward_model.overlong_buffer={enable:True,len:9}", "reward.overlong_buffer", 9),
        ("actor_rollout_ref.rollout.multi_turn={enable:False,tool_config_path:t.yaml}", "agent.name", None),
        ("actor_rollout_ref.rollout.multi_turn={enable:True,tool_config_path:t.yaml}", "agent.name", "tool"),
        ("custom_reward_function.path=pkg://a/b", "reward.function", "a.b:compute_score"),
        ("trainer.experiment_name=0.50", "trainer.experiment_name", "0.50"),
        ("actor_rollout_ref.actor={policy_loss:{loss_mode:cispo},clip_ratio_low:10}", "loss.clip_low", 1),
        ("algorithm.rollout_correction={bypass_mode:True,rollout_is:token}", "correction.importance", None),
    ],
)
def test_recipe_means_what_verl_would_do(words, key, value, tmp_path):
    configured(f"{BASE} trainer.logger=console {words}", tmp_path)
    assert translate(f"{BASE} {words}".split()).settings.get(key) == value


def test_dapo_command(tmp_path):
    config = configured(
        f"""{BASE} algorithm.adv_estimator=grpo actor_rollout_ref.actor.clip_ratio_high=0.28
        actor_rollout_ref.actor.clip_ratio_c=10.0 algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc
        algorithm.filter_groups.max_num_gen_batches=10 reward_model.reward_manager=dapo data.max_response_length=8192
        reward_model.overlong_buffer.enable=True reward_model.overlong_buffer.len=4096 trainer.nnodes=2
        actor_rollout_ref.rollout.top_k=-1 actor_rollout_ref.rollout.val_kwargs.top_p=0.7 trainer.logger=console
        algorithm.rollout_correction.rollout_rs=token_k1 algorithm.rollout_correction.rollout_rs_threshold=0.25_2.0""",
        tmp_path,
    )
    loss, reward, algorithm = config.components.loss, config.components.reward, config.algorithm
    assert (loss.clip_low, loss.clip_high, loss.cap) == (0.2, 0.28, 10)
    assert (reward.overlong_limit, reward.overlong_buffer) == (8192, 4096)
    assert (algorithm.filter_groups, algorithm.max_refills, algorithm.kl_coef) == ("compute_score/acc", 9, 0)
    assert (config.components.launcher.workers, config.correction.bounds) == (16, (0.5, 4))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("actor_rollout_ref.actor.optim.lrr=1", "Did you mean"),
        ("algorithm.adv_estimator=optimal_token_baseline", "no counterpart of optimal_token_baseline"),
        ("algorithm.use_kl_in_reward=True actor_rollout_ref.actor.use_kl_loss=True", "not in both"),
        ("actor_rollout_ref.model.lora.rank=8", "trains all weights"),
        ("actor_rollout_ref.rollout.multi_turn.function_tool_path=tools.py", "is not read"),
        ("trainer.project_name=${now:%Y}", "oc.env is the only"),
        ("data.train_max_samples=100", "cut the file"),
        ("trainer.logger=[console,swanlab]", "no logger swanlab"),
        ("trainer.experiment_name=${nowhere.set}", "does not set"),
    ],
)
def test_key_without_a_counterpart_is_refused_with_the_reason(words, reason, capsys):
    assert main(["from-verl", *f"{BASE} {words}".split()]) == 2
    assert reason in (error := capsys.readouterr().err)
    assert words.partition("=")[0] in error


@pytest.mark.parametrize(
    "words",
    ["data.max_prompt_length=", "trainer.nnodes=two", "$MODEL", "recipe.sppo.main_sppo", "algorithm.adv_estimator=[a]"],
)
def test_mistyped_command_gets_a_message(words):
    assert main(["from-verl", *BASE.split(), words]) == 2


def test_grpo_command_trains_and_logs_verls_names(tmp_path, capsys):
    model, rows = scenarios.grpo(tmp_path)["model.path"], tmp_path / "verl.jsonl"
    row = {
        "prompt": [{"role": "user", "content": "Well?"}],
        "data_source": "toy",
        "reward_model": {"ground_truth": "1"},
    }
    rows.write_text(f"{json.dumps(row)}\n" * 4)
    (tmp_path / "reward.py").write_text(
        "def score(solution_str, ground_truth, scale):\n    return scale * len(solution_str.encode())"
    )
    first, last = run_translated(
        f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files={rows} data.val_files={rows}
        data.train_batch_size=2 data.max_response_length=8 actor_rollout_ref.model.path={model}
        actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1
        actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.rollout.name=hf actor_rollout_ref.rollout.n=4
        custom_reward_function.path={tmp_path}/reward.py custom_reward_function.name=score
        +custom_reward_function.reward_kwargs.scale=-1 'trainer.logger=["console"]' trainer.n_gpus_per_node=1
        trainer.total_epochs=1""",
        tmp_path,
        capsys,
    )
    assert first["critic/score/mean"] == first["reward/mean"] < 0
    assert (first["actor/grad_norm"], first["actor/kl_loss"]) == (first["grad_norm"], first["kl"])
    assert last["val-core/toy/reward/mean@1"] == last["val/reward/mean"]


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("megatron", marks=pytest.mark.backend)])
def test_supervised_command_trains(engine, tmp_path, capsys):
    settings = scenarios.sft(tmp_path)
    metrics = run_translated(
        f"""torchrun --standalone --nnodes=1 --nproc_per_node=1 -m verl.trainer.sft_trainer engine={engine}
        optim={engine} model.path={settings["model.path"]} data.train_files={settings["data.train_files"]}
        data.train_batch_size=3 data.messages_key=messages data.pad_mode=no_padding
        optim.lr=1e-3 optim.min_lr=1e-4 optim.betas=[0.9,0.95]
        trainer.total_training_steps=2 trainer.logger=console""",
        tmp_path,
        capsys,
    )
    assert metrics[0]["train/loss"] == metrics[0]["loss"]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["engine"]["name"] == engine


def test_older_supervised_command_reads_nested_columns(tmp_path):
    words = """-m verl.trainer.fsdp_sft_trainer model.partial_pretrain=m data.train_files=t data.prompt_key=extra_info
    data.response_key=extra_info data.prompt_dict_keys=['question'] +data.response_dict_keys=['answer']
    use_remove_padding=true ulysses_sequence_parallel_size=1 trainer.logger=console"""
    config = configured(words, tmp_path)
    assert (config.data.prompt_key, config.data.answer_key) == ("extra_info.question", "extra_info.answer")


@pytest.mark.backend
def test_ppo_on_megatron_command_trains(tmp_path, capsys):
    settings = scenarios.grpo(tmp_path)
    metrics = run_translated(
        f"""--config-path=config --config-name=ppo_megatron_trainer.yaml algorithm.adv_estimator=gae
        data.prompt_key=question
        data.train_files={settings["data.train_files"]} data.train_batch_size=4 data.max_response_length=8
        actor_rollout_ref.model.path={settings["model.path"]} critic.model.path={settings["model.path"]}
        actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.megatron.tensor_model_parallel_size=1
        +actor_rollout_ref.actor.megatron.override_transformer_config.recompute_granularity=full critic.optim.lr=1e-4
        actor_rollout_ref.rollout.name=hf custom_reward_function.path={SUPPORT}/rewards.py
        custom_reward_function.name=odd_ids algorithm.use_kl_in_reward=True trainer.critic_warmup=0
        trainer.logger=console trainer.n_gpus_per_node=1 trainer.total_training_steps=2""",
        tmp_path,
        capsys,
    )
    assert all(line["critic/vf_loss"] > 0 for line in metrics)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["engine"]["name"] == "megatron"
