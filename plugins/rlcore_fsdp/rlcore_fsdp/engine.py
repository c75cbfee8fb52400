"""The FSDP engine trains transformers models."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor

from rlcore import UsageError
from rlcore.config import Count, NonNegative
from rlcore.contracts import (
    Bucket,
    DeviceCapability,
    EngineCapability,
    EngineLayout,
    EngineSetup,
    EngineState,
    Metrics,
    supports,
)
from rlcore.objective import Objective
from rlcore.optimizers import AdamW
from rlcore.runtime import may_compile, some_process_group
from rlcore.weights import StoredTensor, in_buckets
from rlcore_fsdp import estimating, lora
from rlcore_fsdp.budget import sizes_of, token_budget
from rlcore_fsdp.expert_parallel import check_divisible, experts_in
from rlcore_fsdp.loading import Loader
from rlcore_fsdp.local_weights import LocalWeights
from rlcore_fsdp.optimizer import OptimizerState
from rlcore_fsdp.probe import describe_path, probe
from rlcore_fsdp.recurrent.choosing import recurrence_kind
from rlcore_fsdp.routing import Routers
from rlcore_fsdp.scoring import Scorer, rehearse_training
from rlcore_fsdp.sharded_weights import ShardedWeights
from rlcore_fsdp.stand_in import stand_in
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.tree_attention import attention_kind
from rlcore_fsdp.ulysses import Ulysses


@dataclass
class FsdpEngine:
    """Trains a transformers model on one device, or sharded over several with FSDP2."""

    # Run the layers on Triton kernels, or else through torch.compile, on devices that support it.
    compile: bool = True
    # Recompute each layer in the backward pass, to save memory. With auto, only where a micro-batch would not fit.
    activation_checkpointing: bool | Literal["auto"] = "auto"
    # The number of workers over which one copy of the weights is sharded. If unset, it is all of them.
    fsdp_size: Count | None = None
    # The number of workers that split each micro-batch by Ulysses sequence parallelism.
    ulysses_sequence_parallel_size: Count = 1
    expert_model_parallel_size: Count = 1  # The number of workers between which a layer's experts are divided.
    # The weight of each layer's load-balancing loss. It is for supervised training only.
    moe_aux_loss_coeff: NonNegative = 0.0
    param_offload: bool = False  # Keep weights, gradients and optimiser state in CPU memory.
    optimizer_offload: bool = False  # Keep the optimiser's state in CPU memory between steps.

    supports = frozenset(
        {
            EngineCapability.KEPT_IDS,
            EngineCapability.ENTROPY,
            EngineCapability.LORA,
            EngineCapability.LORA_EXPERTS,
            EngineCapability.LORA_VOCABULARY,
            EngineCapability.LORA_VALUES,
            EngineCapability.QUANTIZATION,
            EngineCapability.VALUES,
            EngineCapability.SCORES,
            EngineCapability.TOP_K,
            EngineCapability.ROUTING_REPLAY,
            EngineCapability.OPTIMIZERS,
            EngineCapability.MEDIA,
            EngineCapability.ESTIMATES,
            EngineCapability.CARRIED_WEIGHTS,
            EngineCapability.TRIAL,
        }
    )
    estimate = estimating.estimate
    layouts = staticmethod(estimating.layouts)

    def start(self, setup: EngineSetup) -> EngineLayout:
        """Load the model, probe whether it can be packed, shard it if needed, and size the micro-batches."""
        device = setup.device
        split = self.ulysses_sequence_parallel_size
        self._on_close = ExitStack()
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        estimating.check_sizes(self, world)
        loader = Loader.for_engine(setup)
        if not setup.optim:
            loader.model.requires_grad_(False)
        self.transformer = transformer = Transformer(loader, device, setup.dtype)
        self.is_sharded = world > 1 or self.param_offload
        self._copies = loader.copies
        # Rank 0 saves these tensors, so it reads them now, in case the model's files change during the run.
        carried = {name: tensor.to(setup.dtype) for name, tensor in loader.carried.items()} if setup.optim else {}
        self._carried = carried if rank else {name: tensor.in_memory() for name, tensor in carried.items()}
        local = None if self.is_sharded else LocalWeights(loader)
        probe(transformer, quiet=rank > 0)  # Weights that will be sharded are still the loader's stand-ins here.
        compiled = self.compile and may_compile(device)
        if compiled and split == 1:
            rehearse_training(transformer, device)
            transformer.use_triton_layers(device, are_loaded=not self.is_sharded)
        routers = self._routers(transformer, setup)
        self._check_ulysses(transformer)
        sizes = sizes_of(transformer, world)
        self._weights = local or self._sharded(loader, setup, self.fsdp_size or world)
        trained = self._weights.trained if setup.initial_adapter else {}
        self._initial = {name: tensor.detach().clone() for name, tensor in trained.items()}
        if setup.optim:
            self._optimizer = OptimizerState(
                setup.optimizer or AdamW(),
                self._weights.trained,
                setup.optim,
                transformer.device,
                self.optimizer_offload,
            )

        self._routing = routers.hooked if routers else nullcontext
        self._scorer = Scorer(
            transformer,
            attention_kind(device, transformer.needs.attentions),
            recurrence_kind(transformer.needs, device, setup.dtype, split),
            compiled=compiled,
            has_triton=supports(device, DeviceCapability.TRITON),
            ulysses=Ulysses.among_neighbours(split) if split > 1 else None,
            all_reduce_max=self._weights.all_reduce_max,
            recomputes_together=self._weights.has_inner_units,
            routers=routers,
            balances=bool(self.moe_aux_loss_coeff),
        )
        budget = token_budget(self, sizes, device.memory()[0] - setup.reserved_bytes, self._scorer.compiles_all_layers)
        self._scorer.recomputes_above = budget.recomputes_above
        self._scorer.keeps_logits_up_to = budget.keeps_logits_up_to
        if self.is_sharded and self.activation_checkpointing == "auto":  # The ranks' free memory may differ.
            self._scorer.recomputes_above = -self._weights.all_reduce_max(-int(budget.recomputes_above))
        return EngineLayout(budget.tokens, transformer.packs, world // split, rank // split, not self.is_sharded)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[TensorDict]) -> list[TensorDict]:
        """Score the micro-batches without a gradient, and only then copy the outputs to the CPU."""
        with self._routing():
            outputs = [TensorDict(self._score(batch), batch["trained"].shape) for batch in micro_batches]
        return [output.apply(torch.Tensor.cpu) for output in outputs]

    def forward_without_adapters(self, micro_batches: Sequence[TensorDict]) -> list[TensorDict]:
        """Score the micro-batches with the LoRA adapters scaled to zero, or as they were in the initial adapter."""
        with self._with_initial_adapter() if self._initial else lora.switched_off(self.transformer.model):
            return self.forward(micro_batches)

    def forward_with_experts(self, micro_batches: Sequence[TensorDict]) -> list[tuple[TensorDict, Tensor]]:
        """Score one micro-batch at a time, and read the experts that the routers chose for it."""
        return [(self.forward([batch])[0], self._scorer.chosen_experts(batch)) for batch in micro_batches]

    def forward_backward(self, micro_batches: Sequence[TensorDict], objective: Objective) -> list[Metrics]:
        """Run each micro-batch forward and backward, scaling the loss so that the ranks' gradients add up."""
        reports: list[dict[str, Tensor]] = []
        for batch in micro_batches:
            self._weights.before_backward(is_last=len(reports) == len(micro_batches) - 1)
            with self._routing():
                outputs = self._score(batch)
                balance = outputs.pop("balance", None)
                loss, totals = objective(batch, TensorDict(outputs, batch["trained"].shape))
                if balance is not None:
                    loss = loss + self.moe_aux_loss_coeff * getattr(objective, "weight", 1.0) * balance[0]
                    totals = totals | {"aux_loss": balance[1].detach()}
                (loss * self._weights.loss_scale).backward()
            reports.append(totals)
        return [{name: total.item() for name, total in totals.items()} for totals in reports]

    def step(self, lr: float) -> float:
        """Step the optimiser on the fp32 master weights, and refresh their copies in the compute dtype."""
        norm = self._optimizer.step(self._weights.take_gradients(), lr, self._weights.all_reduce_sum)
        self._weights.masters_changed()
        return norm

    def weights(self, bucket_bytes: float) -> Iterator[Bucket]:
        """Yield the weights under their Hugging Face names, all-gathering sharded ones a tensor at a time."""
        tensors = ((name, self._weights.weight(name)) for name in self._weights.state)
        return in_buckets(self.transformer.names.in_files(tensors), bucket_bytes)

    def gradients(self, bucket_bytes: float) -> Iterator[Bucket]:
        """Yield the fp32 gradients, with zeros for a parameter that has none."""
        weights = self._weights

        def whole(name: str) -> Tensor:
            gradient = weights.gradient(name)
            return weights.whole(torch.zeros_like(weights.trained[name]) if gradient is None else gradient)

        gradients = ((name, whole(name)) for name in weights.trained)
        return in_buckets(self.transformer.names.in_files(gradients), bucket_bytes)

    def carried_weights(self) -> dict[str, StoredTensor]:
        """Return the tensors in the model's files that it does not use, such as multi-token prediction layers."""
        return self._carried

    def try_model(self, setup: EngineSetup) -> str:
        """Probe the model on random weights, and say whether it runs packed or padded."""
        with stand_in(setup) as transformer:
            self._routers(transformer, setup)
            self._expert_ranks(transformer, setup)
            self._check_ulysses(transformer)
            return describe_path(transformer)

    def state(self) -> EngineState:
        """Return the master weights and the optimiser's state, which are DTensors if the model is sharded."""
        optimizer = self._optimizer.state() if hasattr(self, "_optimizer") else {}  # A frozen model has none.
        return EngineState(self._weights.state, optimizer, self.transformer.names.views, self._copies)

    def state_changed(self) -> None:
        """Refresh the copies of the master weights in the compute dtype."""
        self._weights.masters_changed()

    def close(self) -> None:
        """Drop the model and the optimiser, and release any process group that the engine made."""
        for name in ("transformer", "_scorer", "_routing", "_weights", "_optimizer", "_carried", "_initial"):
            vars(self).pop(name, None)
        vars(self).pop("_on_close", ExitStack()).close()

    @contextmanager
    def _with_initial_adapter(self) -> Iterator[None]:
        lora.swap(self._initial, self._weights.trained)
        self._weights.masters_changed()
        try:
            yield
        finally:
            lora.swap(self._initial, self._weights.trained)
            self._weights.masters_changed()

    def _sharded(self, loader: Loader, setup: EngineSetup, shards: int) -> ShardedWeights:
        # FSDP does the offloading, even for a single rank.
        self._on_close.enter_context(some_process_group(setup.device.collective_backend))
        transformer = self.transformer
        expert_ranks = self._expert_ranks(transformer, setup)
        if expert_ranks > 1:  # The host reads how many rows arrive, which no compiled graph can hold.
            for layer in filter(experts_in, transformer.layers.modules):
                transformer.layers.static.discard(layer)
                transformer.layers.on_triton.pop(layer, None)
        return ShardedWeights(loader, transformer, shards, expert_ranks, self.param_offload)

    def _expert_ranks(self, transformer: Transformer, setup: EngineSetup) -> int:
        """A dense model in a role other than the policy ignores the size that it has inherited."""
        is_policy = setup.optim and not setup.value_head
        if self.expert_model_parallel_size == 1 or not (is_policy or experts_in(transformer.model)):
            return 1
        check_divisible(transformer.model, self.expert_model_parallel_size)
        return self.expert_model_parallel_size

    def _routers(self, transformer: Transformer, setup: EngineSetup) -> Routers | None:
        if self.moe_aux_loss_coeff and setup.optim:
            if not setup.supervised or setup.model.lora_rank:
                raise UsageError("engine.moe_aux_loss_coeff is for supervised training of all weights. Set it to 0.")
            return Routers(transformer, "engine.moe_aux_loss_coeff", keeps_logits=True)
        return Routers(transformer, "algorithm.routing_replay") if setup.routing_replay else None

    def _score(self, batch: TensorDict) -> dict[str, Tensor]:
        return self._weights.run(functools.partial(self._scorer, batch))

    def _check_ulysses(self, transformer: Transformer) -> None:
        split = self.ulysses_sequence_parallel_size
        needs = transformer.needs
        counts = {f"{shape.heads} attention heads": shape.heads for shape in needs.attentions}
        counts |= {f"{shape.heads} recurrent heads": shape.heads for shape in needs.scans}
        counts |= {f"{shape.channels} convolution channels": shape.channels for shape in needs.convolutions}
        reasons = [f"does not divide its {what}" for what, count in counts.items() if count % split]
        if split > 1 and not transformer.packs:
            reasons.append("needs one that can be packed")
        if reasons:
            raise UsageError(f"engine.ulysses_sequence_parallel_size={split} does not fit the model: it {reasons[0]}.")
