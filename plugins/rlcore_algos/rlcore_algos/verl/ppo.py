"""Translates the keys of verl's main_ppo. They are written here without the prefix `actor_rollout_ref.`."""

from typing import Any

from rlcore_algos.verl import shared
from rlcore_algos.verl.command import Command

_SAME = ("gae", "grpo", "rloo", "opo", "gpg", "gdpo", "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline")
_ADVANTAGES = {n: n for n in _SAME} | {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo", "grpo_passk": "pass_at_k"}
_LOSSES = {n: n for n in ("gspo", "geo_mean", "cispo", "sapo", "clip_cov", "kl_cov")}
_LOSSES |= {"vanilla": "dual_clip", "gpg": "policy_gradient"}
_KL = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
_FLAGS = {  # These map verl's rollout keys to each server's own options.
    "vllm": {
        name: name for name in ("enforce_eager", "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill")
    },
    "sglang": {"enforce_eager": "disable_cuda_graph", "max_num_seqs": "max_running_requests"},
}


def translate_ppo(command: Command) -> None:
    """Fill in the command's settings for an RL recipe, with verl's defaults for keys that are not given."""
    shared.model(command)
    _data(command)
    _advantage(command)
    _loss(command)
    _kl(command)
    _correction(command)
    _reward(command)
    _agent(command)
    shared.optimizer(command, "actor.optim", "optim", lr=1e-6)
    _engines(command)
    shared.lora(command)
    _rollout(command, shared.trainer(command, "verl_examples", "gsm8k", epochs=30, devices=8))
    command.carry("trainer.val_before_train", "trainer.val_before_train")
    command.carry("data.seed", "trainer.seed")


def _data(command: Command) -> None:
    carry = command.carry
    peek = command.peek
    batch = carry("data.train_batch_size", "data.train_batch_size", 1024)
    key = "actor.ppo_mini_batch_size"
    command.put("algorithm.mini_batch_size", peek(key, min(256, batch)), key)
    carry("actor.ppo_epochs", "algorithm.epochs")
    carry("data.prompt_key", "data.prompt_key", "prompt")
    lengths = carry("data.max_prompt_length", "data.max_prompt_length", 512)
    lengths += carry("data.max_response_length", "rollout.max_new_tokens", 512)
    carry("rollout.max_model_len", "model.max_length", lengths)
    if peek("data.filter_overlong_prompts"):
        command.put("data.truncation", "drop", "data.filter_overlong_prompts", "data.truncation")
    else:
        command.put("data.truncation", None, "data.filter_overlong_prompts")
        carry("data.truncation", "data.truncation", "error", {name: name for name in ("error", "left", "right")})
    carry("data.shuffle", "sampler.name", names={True: "shuffled", False: "sequential"})


def _advantage(command: Command) -> None:
    carry = command.carry
    divides = "algorithm.norm_adv_by_std_in_grpo"
    name = carry("algorithm.adv_estimator", "advantage.name", "gae", _ADVANTAGES)
    if name == "grpo":
        command.put("advantage.name", "grpo" if command.peek(divides, True) else "dr_grpo", divides)
    if name == "pass_at_k":
        carry(divides, "advantage.normalize")
    if name in ("gae", "reinforce_plus_plus"):
        carry("algorithm.gamma", "advantage.gamma")
    if name == "gae":
        carry("algorithm.lam", "advantage.lam")
    if name == "gdpo":
        key = "algorithm.gdpo_reward_keys"
        parts = [f"{_function_name(command)}/{part}" for part in command.peek(key, [])]
        command.put("advantage.parts", parts, key)
        carry("algorithm.gdpo_reward_weights", "advantage.weights")
    command.dismiss(f"algorithm.gamma algorithm.lam {divides}", "this advantage does not use it")


def _loss(command: Command) -> None:
    carry = command.carry
    peek = command.peek
    name = carry("actor.policy_loss.loss_mode", "loss.name", "vanilla", _LOSSES)
    options: dict[Any, dict[str, tuple[str, float]]] = {
        "dual_clip": {"cap": ("clip_ratio_c", 3.0)},
        "sapo": {"tau_positive": ("tau_pos", 1.0), "tau_negative": ("tau_neg", 1.05)},
        "clip_cov": {"share": ("policy_loss.clip_cov_ratio", 2e-4)},
        "kl_cov": {"share": ("policy_loss.kl_cov_ratio", 2e-4), "coef": ("policy_loss.ppo_kl_coef", 0.1)},
    }
    for option, (key, default) in options.get(name, {}).items():
        carry(f"actor.{key}", f"loss.{option}", default)
    if name == "clip_cov":
        keys = [f"actor.policy_loss.clip_cov_{end}" for end in ("lb", "ub")]
        command.put("loss.bounds", [peek(keys[0], 1.0), peek(keys[1], 5.0)], *keys)
    if name in ("dual_clip", "gspo", "geo_mean", "cispo", "clip_cov"):
        for side in ("low", "high"):
            key = f"actor.clip_ratio_{side}"
            if command.values.get(key, 0.2) is None:
                command.put(f"loss.clip_{side}", peek("actor.clip_ratio", 0.2), key, "actor.clip_ratio")
            else:
                carry(key, f"loss.clip_{side}", 0.2)
    if name == "cispo":  # from 1 on, there is no lower bound
        command.settings["loss.clip_low"] = min(command.settings["loss.clip_low"], 1)
    command.dismiss("actor.clip_ratio", "verl reads it only where clip_ratio_low or clip_ratio_high is null")
    command.dismiss(
        "actor.clip_ratio_* actor.tau_* actor.policy_loss.*_cov_* actor.policy_loss.ppo_kl_coef",
        "this loss does not use it",
    )
    if name in ("geo_mean", "sapo"):
        command.put("algorithm.aggregation", "seq-mean-token-mean", "actor.loss_agg_mode", note="verl's, for this loss")
    else:
        carry("actor.loss_agg_mode", "algorithm.aggregation", names={mode: mode for mode in _AGGREGATIONS})
    carry("actor.entropy_coeff", "algorithm.entropy_coef")


def _kl(command: Command) -> None:
    carry = command.carry
    switches = ("actor.use_kl_loss", "algorithm.use_kl_in_reward")
    in_loss, in_reward = map(command.peek, switches)
    command.put("algorithm.kl_in", "loss" if in_loss else "reward" if in_reward else None, *switches)
    if in_loss and in_reward:
        command.refuse(switches[1], "the KL term is in the loss or in the reward, and not in both. Choose one")
    if in_loss:
        carry("actor.kl_loss_coef", "algorithm.kl_coef", 0.001)
        carry("actor.kl_loss_type", "algorithm.kl_estimator", "low_var_kl", _KL)
    elif in_reward:
        carry("algorithm.kl_ctrl.kl_coef", "algorithm.kl_coef", 0.001)
        carry("algorithm.kl_penalty", "algorithm.kl_estimator", "kl", _KL)
        command.put("algorithm.kl_target", None, "algorithm.kl_ctrl.type")
        if command.peek("algorithm.kl_ctrl.type") == "adaptive":
            carry("algorithm.kl_ctrl.target_kl", "algorithm.kl_target", 0.1)
            carry("algorithm.kl_ctrl.horizon", "algorithm.kl_horizon")
    command.dismiss("actor.kl_loss_* algorithm.kl_ctrl.* algorithm.kl_penalty", "verl does not use it either, as set")
    if in_loss or in_reward:
        carry("ref.model.path", "reference.path")
    else:
        command.dismiss("ref.*", "without a KL term, no reference model is loaded")


def _correction(command: Command) -> None:
    carry = command.carry
    peek = command.peek
    section = "algorithm.rollout_correction"
    if peek(f"{section}.bypass_mode"):
        command.dismiss(f"{section}.rollout_is", "in bypass mode, the loss's own ratio corrects")
    elif carry(f"{section}.rollout_is", "correction.importance", names={"token": "token", "sequence": "sequence"}):
        carry(f"{section}.rollout_is_threshold", "correction.cap")
    levels = {"token_k1": "token", "seq_sum_k1": "sequence", "seq_mean_k1": "geometric"}
    if carry(f"{section}.rollout_rs", "correction.reject", names=levels):
        # Hydra reads 0.5_2.0 as text, and verl bounds the sampler's probability over the trainer's.
        key = f"{section}.rollout_rs_threshold"
        *low, high = map(float, str(peek(key, 2)).split("_"))
        command.put("correction.bounds", [1 / high, 1 / low[0] if low else high], key)
    carry(f"{section}.bypass_mode", "algorithm.old_logprobs", names={True: "sampler", False: "trainer"})
    command.dismiss(f"{section}.*_threshold", "no correction uses it")
    for key in ("actor.router_replay.mode", "actor.megatron.router_replay.mode"):
        carry(key, "algorithm.routing_replay", names={"disabled": None, "R2": "trainer", "R3": "rollout"})


def _reward(command: Command) -> None:
    carry = command.carry
    peek = command.peek
    put = command.put
    overlong = "reward_model.reward_kwargs.overlong_buffer_cfg"
    own = peek("custom_reward_function.path")
    managers = {"naive": "function", "prime": "function", "dapo": "function", "batch": "batch"}
    default = "dapo" if "dapo" in command.program else "naive"
    manager = carry("reward_model.reward_manager", "reward.name", default, managers)
    shapes = peek("reward_model.reward_manager", default) == "dapo" and peek(f"{overlong}.enable")
    if peek("reward_model.enable"):
        put("reward.name", "reward_model", "reward_model.enable")
        carry("reward_model.model.path", "reward_model.path")
        if own or shapes:
            command.refuse("reward_model.enable", "beside other rewards, give the model as a part of reward=combined")
    elif own:
        put("reward.name", "combined" if shapes else manager, "reward_model.enable")
        keys = "custom_reward_function.path", "custom_reward_function.name"
        where = (
            own.removeprefix("pkg://").replace("/", ".") if own.startswith("pkg://") else own.removeprefix("file://")
        )
        put("reward.function", f"{where}:{_function_name(command)}", *keys)
        command.carry_all("custom_reward_function.reward_kwargs", "reward.kwargs")
    else:
        put("reward.name", "by_source", "reward_model.enable")
    if shapes:
        limit = peek("reward_model.reward_kwargs.max_resp_len", peek("data.max_response_length", 512))
        put("reward.overlong_limit", limit, "reward_model.reward_kwargs.max_resp_len", f"{overlong}.enable")
        carry(f"{overlong}.len", "reward.overlong_buffer")
        carry(f"{overlong}.penalty_factor", "reward.overlong_penalty")
    command.dismiss(f"{overlong}.log", "the penalty is always logged")
    command.dismiss(
        f"{overlong}.* reward_model.reward_kwargs.max_resp_len",
        "only the reward manager dapo has that penalty, and only if enabled",
    )
    command.dismiss("custom_reward_function.path custom_reward_function.name", "no function's file is named")
    command.dismiss("reward_model.model.path", "reward_model.enable is off")
    _dynamic_sampling(command, has_overlong_penalty=bool(shapes), has_own_function=bool(own))


def _dynamic_sampling(command: Command, has_overlong_penalty: bool, has_own_function: bool) -> None:
    peek = command.peek
    put = command.put
    keys = "algorithm.filter_groups.enable", "algorithm.filter_groups.metric"
    if peek(keys[0]):
        metric = peek(keys[1], "reward")
        totals = {"score": "overlong/unshaped" if has_overlong_penalty else "reward"}
        totals |= dict.fromkeys(("reward", "seq_reward", "seq_final_reward"), "reward")
        note = ""
        if has_own_function and metric == "acc":
            note = "if your function returns a plain number, set this to reward"
        put("algorithm.filter_groups", totals.get(metric, f"{_function_name(command)}/{metric}"), *keys, note=note)
        key = "algorithm.filter_groups.max_num_gen_batches"
        draws = peek(key, 0)
        put("algorithm.max_refills", draws - 1 if draws > 0 else 100, key)
    command.dismiss("algorithm.filter_groups.*", "filtering is off, or sizes its own draws")


def _function_name(command: Command) -> str:
    return command.peek("custom_reward_function.name", "compute_score")


def _agent(command: Command) -> None:
    carry = command.carry
    section = "rollout.multi_turn"
    for name, remedy in {"function_tool_path": "agent.tools", "interaction_config_path": "agent=environment"}.items():
        if command.peek(key := f"{section}.{name}"):
            command.refuse(key, f"that file is not read. See {remedy} in docs/agents.md")
    is_on = command.peek(f"{section}.enable", True) or command.peek("rollout.agent.default_agent_loop") == "tool_agent"
    if not (is_on and command.peek(f"{section}.tool_config_path")):
        command.dismiss(f"{section}.*", "it is off, or no tools are configured")
        return
    command.put("agent.name", "tool", f"{section}.enable")
    carry("rollout.agent.default_agent_loop", "agent.name", names={"tool_agent": "tool"})
    carry(f"{section}.tool_config_path", "agent.tool_config_path")
    keys = f"{section}.max_assistant_turns", f"{section}.max_user_turns"
    limits = command.peek(keys[0], 1000), command.peek(keys[1], 1000) + 1  # verl sets none, but for the tokens
    command.put("agent.max_turns", min(limits), *keys)
    carry(f"{section}.max_parallel_calls", "agent.max_calls_per_turn", 1)
    carry(f"{section}.max_tool_response_length", "agent.max_tool_output_chars", 256)
    command.put("agent.history", "append")
    command.dismiss(f"{section}.format", "the format of calls is that of the chat template")


def _engines(command: Command) -> None:
    carry = command.carry
    peek = command.peek
    names = {"dp": "fsdp", "fsdp": "fsdp", "fsdp2": "fsdp", "megatron": "megatron"}
    names |= {
        f"ppo_{kind}trainer{end}": name
        for kind, name in (("", "fsdp"), ("megatron_", "megatron"))
        for end in ("", ".yaml")
    }
    keys = ("--config-name", "--cn", "model_engine", "actor.strategy", "critic.strategy")
    engines = [carry(key, "engine.name", names=names) for key in keys]
    is_megatron = "megatron" in engines or command.left("actor.megatron.*")
    command.put("engine.name", "megatron" if is_megatron else "fsdp")
    roles = {"actor": "engine"}
    if command.settings.get("advantage.name") == "gae":
        roles["critic"] = "critic.engine"
        carry("critic.model.path", "critic.path")
        carry("critic.cliprange_value", "critic.clip")
        key = "trainer.critic_warmup"
        command.put(
            "critic.warmup_steps", max(peek(key, 0) - 1, 0), key, note="verl trains the policy from that step on"
        )
        shared.optimizer(command, "critic.optim", "critic.optim", lr=1e-5)
    else:
        command.dismiss("critic.*", "this advantage needs no critic")
    for role, target in roles.items():
        if is_megatron:
            shared.megatron(command, f"{role}.megatron", target, f"{role}.optim")
        else:
            section = "critic.model" if role == "critic" else "model"
            recomputes = f"{section}.enable_gradient_checkpointing"
            shared.fsdp(command, f"{role}.fsdp_config", target, recomputes, f"{role}.ulysses_sequence_parallel_size")
    if "algorithm.kl_coef" in command.settings:
        carry(f"ref.{'megatron' if is_megatron else 'fsdp_config'}.param_offload", "reference.engine.param_offload")
    others = "*.fsdp_config.* *model.enable_gradient_checkpointing *.ulysses_*"
    others = others if is_megatron else "*.megatron.* *.optimizer_cpu_offload"
    command.dismiss(others, "it is for the other engine")


def _rollout(command: Command, workers: int) -> None:
    carry = command.carry
    peek = command.peek
    name = carry("rollout.name", "rollout.name", "vllm", {"vllm": "vllm", "sglang": "sglang", "hf": "native"})
    carry("rollout.n", "rollout.n", 1)
    for source, target in (("rollout", "rollout"), ("rollout.val_kwargs", "val")):
        for option in ("temperature", "top_p"):
            carry(f"{source}.{option}", f"{target}.{option}")
        command.put(f"{target}.top_k", max(peek(f"{source}.top_k", 0), 0) or None, f"{source}.top_k")
    carry("rollout.val_kwargs.n", "val.n")
    key = "rollout.val_kwargs.do_sample"
    command.put("val.temperature", None if peek(key, True) else 0, key)
    key = "rollout.gpu_memory_utilization"
    command.put("rollout.memory_fraction", peek(key), key, note="of free memory")
    if name in _FLAGS:
        carry("rollout.tensor_model_parallel_size", "rollout.tensor_parallel_size", 1 if workers % 2 else 2)
        carry("rollout.data_parallel_size", "rollout.data_parallel_size")
        key = "rollout.expert_parallel_size"
        command.put("rollout.expert_parallel", peek(key, 1) > 1 or None, key)
        given = {key: flag for option, flag in _FLAGS[name].items() if (key := f"rollout.{option}") in command.values}
        command.put("rollout.options", {flag: peek(key) for key, flag in given.items()} or None, *given)
        command.dismiss("*.disable_mm_preprocessor_cache", "a weight update clears the server's caches")
        command.carry_all(f"rollout.engine_kwargs.{name}", "rollout.options")
    sizes = "rollout.tensor_model_parallel_size rollout.data_parallel_size rollout.expert_parallel_size"
    flags = " ".join(f"rollout.{option}" for option in _FLAGS["vllm"])
    command.dismiss(f"{sizes} {flags} rollout.engine_kwargs.*", "it is for another rollout")
