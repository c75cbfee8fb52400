"""Implements `rlcore from-verl`, which prints the recipe for a verl command line and the fate of each key."""

from collections.abc import Sequence
from typing import Any

from rlcore.config import as_yaml
from rlcore.errors import UsageError, suggest
from rlcore_algos.verl.command import Command
from rlcore_algos.verl.ppo import translate_ppo
from rlcore_algos.verl.sft import translate_sft

_USAGE = """usage: rlcore from-verl python3 -m verl.trainer.main_ppo key=value ... > recipe.yaml

Prints the recipe that equals a verl command line, and says what became of each key."""
_TRAINERS = ("main_ppo", "main_ppo_sync", "sft_trainer", "sft_trainer_ray", "fsdp_sft_trainer")
_PROGRAMS = (*(f"verl.trainer.{name}" for name in _TRAINERS), "recipe.dapo.main_dapo")
_UNNECESSARY = {
    "micro-batches are sized from free memory, and never change the gradient": (
        "*micro_batch_size* *max_token_len_per_gpu *use_dynamic_bsz data.val_batch_size data.gen_batch_size"
    ),
    "sequences are always packed and balanced, and a group's prompt is shared where the engine can": (
        "*use_remove_padding data.pad_mode *pad_to_length* trainer.balance_batch data.balance_dp_token *prefix_grouper"
    ),
    "rlcore chooses its own kernels, and whole logits never exist": (
        "*use_fused_kernels *fused_kernel_options.* *use_liger *entropy_from_logits* *entropy_checkpointing *_fusion "
        "*.attention_backend *.moe_enable_deepep *.moe_token_dispatcher_type *.moe_grouped_gemm *.attn_implementation "
        "*.sequence_parallel *forward_prefetch *reshard_after_forward *use_orig_params *wrap_policy.* *tiled_mlp.* "
        "*enable_activation_offload *.use_distributed_optimizer *.moe_shared_expert_overlap"
    ),
    "master weights and the optimiser are fp32, and are offloaded whole": (
        "*.model_dtype *.grad_offload *.overlap_cpu_optimizer_d2h_h2d *.optimizer_offload_fraction "
        "*.use_precision_aware_optimizer"
    ),
    "weights are read from the Hugging Face folder, and saved in the background": (
        "*use_mbridge *vanilla_mbridge *use_dist_checkpointing *dist_checkpointing_path *use_shm *async_save"
    ),
    "the rollout is always a server that sleeps during training, and gets its weights in buckets": (
        "rollout.mode rollout.free_cache_engine rollout.load_format rollout.layered_summon rollout.multi_stage_wake_up "
        "*hybrid_engine rollout.checkpoint_engine.* rollout.update_weights_bucket_megabytes "
        "rollout.enable_prefix_caching rollout.skip_tokenizer_init rollout.enable_rollout_routing_replay"
    ),
    "it is always on": (
        "data.return_raw_chat data.return_multi_modal_inputs rollout.calculate_log_probs actor.calculate_entropy "
        "rollout.disable_log_stats"
    ),
    "each step's episodes are in the run's samples/, for `rlcore report`": (
        "trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir"
    ),
    "that model takes the policy's layout, which gives the same result": (
        "ref.megatron.* ref.fsdp_config.* ref.ulysses_* ref.use_torch_compile ref.strategy "
        "critic.megatron.*_parallel_size"
    ),
    "a reward model runs on the policy's kind of engine, and reward functions in a pool that sizes itself": (
        "reward_model.rollout.* reward_model.use_reward_loop *num_workers reward_model.enable_resource_pool "
        "reward_model.nnodes reward_model.n_gpus_per_node reward_model.launch_reward_fn_async reward_model.strategy "
        "reward_model.model.fsdp_config.* reward_model.megatron.* reward_model.model.input_tokenizer"
    ),
    "the launcher sees to that": (
        "--config-path --cp --node-rank --master-* *nccl_timeout trainer.device trainer.ray_wait_* ray_kwargs.* "
        "ray_init.* trainer.use_legacy_worker_impl trainer.use_v1 data.filter_overlong_prompts_workers hydra.*"
    ),
    "tokens are never derived from text again, so there is nothing to check": (
        "data.ignore_input_ids_mismatch *tokenization_sanity_check_mode *use_inference_chat_template"
    ),
    "trainer.seed decides all randomness": "*.seed *data_loader_seed",
    "trainer.profile_steps writes traces": "*profiler.* trainer.profile_*",
}
# These keys have no counterpart. Each has the values at which it does nothing, and the remedy for other values.
_IDLE: dict[str, tuple[tuple[Any, ...], str]] = {
    "*optim.lr_warmup_init": ((0,), "a warm-up starts from 0"),
    "*optim.optimizer": (("AdamW", "adam"), "the optimiser is AdamW"),
    "*.dtype": (("bfloat16",), "set model.dtype, which holds for every role"),
    "data.image_key": (("images", "image"), "name that column images"),
    "data.video_key": (("videos", "video"), "name that column videos"),
    "data.tools_key": (("tools",), "name that column tools"),
    "data.reward_fn_key": (("data_source",), "name that column data_source"),
    "data.*_max_samples": ((-1,), "cut the file, or limit trainer.total_steps"),
    "data.validation_shuffle actor.shuffle critic.shuffle": ((False,), "a batch's prompts keep their order"),
    "data.custom_cls.*": ((), "give data.train_files=file.py:function, which returns the rows"),
    "model.exclude_modules": ((".*visual.*",), "name the layers to adapt in model.lora_targets"),
    "model.lora_adapter_path": ((), "merge it with `rlcore export --merge`, or resume a run of rlcore's"),
    "rollout.do_sample": ((True,), "training needs samples"),
    "rollout.ignore_eos": ((False,), "an episode ends at the model's end token"),
    "rollout.pipeline_model_parallel_size": ((1,), "use rollout.tensor_parallel_size"),
    "rollout.agent.default_agent_loop": (("single_turn_agent",), "write the loop as an agent: see docs/agents.md"),
    "*.tool_response_truncate_side": (("middle",), "a long output loses its middle"),
    "trainer.critic_warmup": ((0,), "this advantage has no critic to warm up"),
    "trainer.val_only": ((False,), "leave it out, and use `rlcore eval`"),
    "trainer.resume_from_path": ((), "merge that checkpoint into a Hugging Face folder, and give it as model.path"),
    "trainer.default_hdfs_dir": ((), "set trainer.checkpoint_dir, which takes a URL"),
    "trainer.v1.* async_training.*": (("sync",), "set algorithm.max_staleness"),
    "algorithm.use_pf_ppo *batch_normalize *.mtp.enable": ((False,), "see the differences in docs/algorithms.md"),
    "algorithm.rollout_correction.loss_type": (("ppo_clip",), "choose loss=policy_gradient"),
    "*moe_aux_loss_coeff *moe_z_loss_coeff": ((0,), "RL has no auxiliary loss; for sft, set engine.moe_aux_loss_coeff"),
}


def from_verl(words: Sequence[str]) -> None:
    """Print the recipe for a verl command line. Raise UsageError afterwards if any key was refused."""
    if list(words) in ([], ["-h"], ["--help"]):
        print(_USAGE)
        return
    command = translate(words)
    print(recipe_of(command), end="")
    if refused := [f"  {line}" for line in _account(command, "refused")]:
        raise UsageError("\n".join(["The recipe does not equal the command, since these keys are refused:", *refused]))


def translate(words: Sequence[str]) -> Command:
    """Translate a verl command line, and mark every key as translated, unnecessary or refused."""
    command = Command(words)
    if command.program and command.program not in _PROGRAMS:
        raise UsageError(
            f"{command.program} has a training loop of its own. These are translated: {', '.join(_PROGRAMS)}."
        )
    is_rl = "sft" not in command.program and (command.program or any(map(_is_of_rl, command.spellings.values())))
    command.settings["defaults"] = ["grpo" if is_rl else "sft"]
    try:
        (translate_ppo if is_rl else translate_sft)(command)
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        odd = [key for key in command.left() if command.values[key] == "" or "$" in str(command.values[key])]
        hint = f" Is {odd[0]} from a shell variable that is not set?" if odd else " Check the numbers and lists."
        raise UsageError(f"A value is not of the kind that verl takes ({error}).{hint}") from None
    _settle_remaining_keys(command)
    return command


def _settle_remaining_keys(command: Command) -> None:
    for patterns, (idle, remedy) in _IDLE.items():
        for key in command.left(patterns):
            if command.values[key] not in (None, *idle):
                command.refuse(key, f"there is no counterpart: {remedy}")
        command.dismiss(patterns, "at this value it changes nothing")
    for reason, patterns in _UNNECESSARY.items():
        command.dismiss(patterns, reason)
    for key in command.left():
        if command.values[key] in (None, {}, []):
            command.dismiss(key, "it is empty")
        else:
            near = suggest(key, command.asked)
            command.refuse(key, "no counterpart is known" + (f". {near}" if near.startswith("Did") else ""))


def recipe_of(command: Command) -> str:
    """Return the recipe as YAML, followed by comments that say what became of each key."""
    tree: dict[str, Any] = {}
    for key, value in command.settings.items():
        *parents, last = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    lines = ["From a verl command line, with verl's defaults. Unlike verl, rlcore also trains on an epoch's last rows."]
    for verdict in ("refused", "translated", "unnecessary"):
        if account := _account(command, verdict):
            lines += ["", f"{verdict.capitalize()}:", *(f"  {line}" for line in account)]
    return as_yaml(tree) + "\n" + "".join(f"# {' '.join(line.splitlines())}".rstrip() + "\n" for line in lines)


def _account(command: Command, verdict: str) -> list[str]:
    fates = ((key, *command.fates[key]) for key in command.spellings)
    return [f"{name}: {why}" for key, own, why in fates if own == verdict for name in command.spellings[key]]


def _is_of_rl(spellings: list[str]) -> bool:
    return spellings[0].startswith(("actor_rollout_ref.", "algorithm.", "critic.", "reward"))
