"""Translates the keys that verl's RL and supervised trainers share. The defaults are those of verl 0.9."""

from typing import Any

from rlcore_algos.verl.command import Command

_LOGGERS = ("console", "wandb", "tensorboard", "mlflow", "file")
_SIZES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "context", "expert_model", "expert_tensor")


def trainer(command: Command, project: str, experiment: str, epochs: int, devices: int) -> int:
    """Translate the run's length, saving, logging and devices, and return the number of workers."""
    carry = command.carry
    peek = command.peek
    put = command.put
    project = carry("trainer.project_name", "trainer.project_name", project)
    experiment = carry("trainer.experiment_name", "trainer.experiment_name", experiment)
    folder = peek("trainer.default_local_dir", f"checkpoints/{project}/{experiment}")
    put("trainer.output_dir", str(folder), "trainer.default_local_dir", note="verl's checkpoints there are not read")
    carry("trainer.total_epochs", "trainer.total_epochs", epochs)
    key = "trainer.total_training_steps"
    put("trainer.total_steps", peek(key), key, note="in place of the epochs, where verl stops at the nearer of the two")
    for key in ("trainer.save_freq", "trainer.test_freq"):
        put(key, 0 if peek(key, -1) == -1 else peek(key), key)
    carry("trainer.resume_mode", "trainer.resume_mode", names={"auto": "auto", "disable": "disable"})
    for key in ("trainer.max_ckpt_to_keep", "trainer.max_actor_ckpt_to_keep", "trainer.max_critic_ckpt_to_keep"):
        carry(key, "trainer.max_ckpt_to_keep")
    for section in ("checkpoint", "actor.checkpoint"):
        for contents in ("save_contents", "load_contents"):
            carry(f"{section}.{contents}", f"checkpoint.{contents}")
    loggers = listed(peek("trainer.logger", ["console", "wandb"]))
    put("trainer.logger", [name for name in loggers if name in _LOGGERS], "trainer.logger")
    if others := [str(name) for name in loggers if name not in _LOGGERS]:
        command.refuse("trainer.logger", f"there is no logger {others[0]}. Choose from {', '.join(_LOGGERS)}")
    put("trainer.metric_names", "verl")

    keys = ("--nnodes", "trainer.nnodes", "--nproc-per-node", "trainer.n_gpus_per_node")
    machines = peek(keys[0], peek(keys[1], 1))
    workers = machines * peek(keys[2], peek(keys[3], devices))
    put("launcher.name", "ray" if workers > 1 else None)
    put(
        "launcher.workers",
        workers if workers > 1 else None,
        *keys,
        note="one worker needs no launcher" if workers == 1 else "",
    )
    put("launcher.address", "auto" if machines > 1 else None)
    return workers


def model(command: Command) -> None:
    """Translate the model's path and chat template, and the data files."""
    carry = command.carry
    peek = command.peek
    path = peek("model.path", peek("model.partial_pretrain"))
    command.put("model.path", path and str(path), "model.path", "model.partial_pretrain")
    if not path:
        command.refuse("model.path", "the command names no model")
    for key in ("model.trust_remote_code", "data.trust_remote_code"):
        command.put("model.trust_remote_code", peek(key) or None, key)
    carry("model.custom_chat_template", "data.chat_template")
    command.carry_all("data.apply_chat_template_kwargs", "data.chat_template_kwargs")
    command.carry_all("data.mm_processor_kwargs", "model.processor_kwargs")
    carry("actor.freeze_vision_tower", "model.freeze_vision")
    for key in ("data.train_files", "data.val_files"):
        carry(key, key)
    if not peek("data.train_files"):
        command.refuse("data.train_files", "the command names no data")


def lora(command: Command) -> None:
    """Translate the LoRA keys of the chosen engine. Each of verl's engines has its own, and ignores the other's."""
    is_megatron = command.settings["engine.name"] == "megatron"
    own = "model.lora." if is_megatron else "model.lora_"
    other = "model.lora_" if is_megatron else "model.lora."
    if command.peek(f"{own}rank"):
        command.carry(f"{own}rank", "model.lora_rank")
        command.carry(f"{own}alpha", "model.lora_alpha", 32 if is_megatron else 16)
        key = "model.target_modules"
        targets = command.peek(key, "all-linear")
        command.put("model.lora_targets", None if targets == "all-linear" or is_megatron else listed(targets), key)
        command.dismiss(f"{other}rank {other}alpha", "it is for the other engine")
    elif command.peek(f"{other}rank"):
        command.refuse(f"{other}rank", f"with this engine verl ignores it, and trains all weights. Use {own}rank")
    if "model.lora_rank" not in command.settings:
        command.dismiss("model.lora_rank model.lora_alpha model.target_modules model.lora.*", "no adapter is trained")


def optimizer(command: Command, source: str, target: str, **defaults: Any) -> None:
    """Translate the optimiser and learning rate schedule under `source` into `target`."""
    defaults = {
        "weight_decay": 0.01,
        "betas": [0.9, 0.999],
        "lr_warmup_steps_ratio": 0.0,
        "style": "constant",
    } | defaults
    peek = command.peek
    role = source.rpartition(".")[0]

    def first(name: str, keys: list[str], default: Any) -> Any:
        value = next((peek(key) for key in keys if peek(key) is not None), default)
        command.put(f"{target}.{name}", value, *keys)
        return value

    lr = first("lr", [f"{source}.lr"], defaults["lr"])
    for name in ("weight_decay", "betas"):
        first(name, [f"{source}.{name}"], defaults[name])
    first("clip_grad", [f"{role}.grad_clip", f"{source}.clip_grad"], 1.0)
    ratios = [f"{source}.{name}" for name in ("lr_warmup_steps_ratio", "warmup_steps_ratio")]
    first("lr_warmup_steps_ratio", ratios, defaults["lr_warmup_steps_ratio"])
    steps = peek(f"{source}.lr_warmup_steps", -1)
    command.put(f"{target}.lr_warmup_steps", steps if steps > 0 else None, f"{source}.lr_warmup_steps")
    if target != "optim":  # it would otherwise inherit the policy's
        command.settings.setdefault(f"{target}.lr_warmup_steps", None)
    styles = [f"{source}.{name}" for name in ("warmup_style", "lr_scheduler_type", "lr_decay_style", "lr_scheduler")]
    if (style := first("lr_decay_style", styles, defaults["style"])) not in ("constant", "linear", "cosine"):
        command.refuse(next(key for key in styles if peek(key) == style), "choose constant, linear or cosine")
    ratio = peek(f"{source}.min_lr_ratio", peek(f"{source}.min_lr", 0) / lr if lr else 0)
    command.put(f"{target}.min_lr_ratio", round(ratio, 12), f"{source}.min_lr_ratio", f"{source}.min_lr")


def fsdp(command: Command, source: str, target: str, recomputes: str, split: str) -> None:
    """Translate FSDP's keys. `recomputes` and `split` are verl's keys for activation checkpointing and Ulysses."""
    peek = command.peek
    put = command.put
    command.carry(recomputes, f"{target}.activation_checkpointing", True)
    for key in (split, f"{source}.ulysses_sequence_parallel_size"):
        command.carry(key, f"{target}.ulysses_sequence_parallel_size")
    size = peek(f"{source}.fsdp_size", -1)
    put(f"{target}.fsdp_size", size if size > 0 else None, f"{source}.fsdp_size")
    keys = [f"{source}.{name}" for name in ("param_offload", "offload_policy", "cpu_offload", "offload_params")]
    note = "the weights then stay on the host, which is slower: see `rlcore check` for whether they must"
    put(f"{target}.param_offload", any(map(peek, keys)), *keys, note=note if any(map(peek, keys)) else "")
    command.carry(f"{source}.optimizer_offload", f"{target}.optimizer_offload", False)
    for key in (f"{source}.use_torch_compile", f"{source.partition('.')[0]}.use_torch_compile"):
        command.carry(key, f"{target}.compile")


def megatron(command: Command, source: str, target: str, optim: str) -> None:
    """Translate Megatron's parallelism, offloading, recomputation and FP8 keys under `source` into `target`."""
    carry = command.carry
    peek = command.peek
    overrides = f"{source}.override_transformer_config"
    if target == "engine":
        for name in _SIZES:
            carry(f"{source}.{name}_parallel_size", f"{target}.{name}_parallel_size")
    carry(f"{source}.param_offload", f"{target}.param_offload", False)
    keys = [f"{source}.optimizer_offload", f"{optim}.override_optimizer_config.optimizer_cpu_offload"]
    command.put(f"{target}.optimizer_offload", any(map(peek, keys)), *keys)
    keys = [f"{overrides}.recompute_{name}" for name in ("granularity", "method", "num_layers", "modules")]
    command.put(f"{target}.activation_checkpointing", bool(peek(keys[0])), *keys, note="of whole layers")
    carry(f"{overrides}.moe_router_dtype", f"{target}.moe_router_dtype", names={"fp32": "fp32", "fp64": "fp64"})
    for name in ("fp8", "fp8_recipe"):
        carry(f"{overrides}.{name}", f"{target}.{name}")
    carry(f"{source.partition('.')[0]}.use_torch_compile", f"{target}.compile")


def listed(value: Any) -> list[Any]:
    """Wrap a single value in a list, since verl accepts either."""
    return value if isinstance(value, list) else [value]
