"""Computes the log-probabilities and entropy, or the values, of a micro-batch's trained tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from rlcore import RunError
from rlcore.batches import media_of, targets_of, to_device
from rlcore.contracts import Device, DeviceCapability, supports
from rlcore.episodes import Media
from rlcore.logprobs import Targets, outputs_from_logits, token_outputs
from rlcore_fsdp.attention import Attention, Window
from rlcore_fsdp.balance import balance_loss
from rlcore_fsdp.encoder import AHEAD, FEATURE, MediaInputs, text_marks
from rlcore_fsdp.names import ValueHead
from rlcore_fsdp.packing import Ints, pack
from rlcore_fsdp.padding import pad, similar_lengths
from rlcore_fsdp.routing import Routers, routed_keys
from rlcore_fsdp.transformer import Transformer
from rlcore_fsdp.ulysses import SplitRecurrence, Ulysses


@dataclass
class Scorer:
    """Runs the model on a micro-batch, packed as a prefix tree if the model allows it, and padded if not."""

    transformer: Transformer
    attention: Any  # A class that `attention_kind` has chosen.
    recurrence: Any  # PlainRecurrence or TritonRecurrence
    compiled: bool
    has_triton: bool
    ulysses: Ulysses | None
    all_reduce_max: Callable[[int], int]  # It reduces over all the ranks that share the weights.
    recomputes_together: bool  # Those ranks must agree on activation checkpointing.
    recomputes_above: float = math.inf  # A pass with more tokens on one rank has activation checkpointing.
    keeps_logits_up_to: int = 0  # A pass with more tokens on one rank computes its logits again for the gradient.
    routers: Routers | None = None
    balances: bool = False  # A pass with a gradient also returns the routers' "balance" loss.

    @property
    def compiles_layers(self) -> bool:
        """Whether the layers that can be compiled are run compiled."""
        can = self.transformer.packs and getattr(self.attention, "compiles", False)
        return self.compiled and can and not self.ulysses

    @property
    def compiles_all_layers(self) -> bool:
        """Whether every layer is run compiled, which lowers the memory that activations take."""
        has_plain_recurrence = self.transformer.needs.has_state and not self.recurrence.compiles
        return self.compiles_layers and self.transformer.layers.are_static(True) and not has_plain_recurrence

    def __call__(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return "logprobs" and "entropy" for the trained tokens, or "values" if the model has a value head."""
        transformer = self.transformer
        bounds = batch["sequences", "length"].numpy().cumsum()[:-1]
        ids = batch["tokens", "ids"].numpy()
        trained = batch["tokens", "trained"].numpy()
        # A token is predicted from the one before it, so nothing after a sequence's last such token is needed.
        sources = []
        media = []
        self._places = []
        parts = np.split(np.arange(len(ids)), bounds), np.split(trained, bounds)
        for places, mask, given in zip(*parts, media_of(batch) or [()], strict=True):
            if mask.any():
                sources.append(np.flatnonzero(mask) - 1)
                self._places.append(places[: sources[-1][-1] + 1])
                media.append([each for each in given if each.start <= sources[-1][-1]])
        inputs = [ids[places] for places in self._places]
        experts = batch["tokens", "experts"].numpy() if "experts" in batch["tokens"] else None
        routes = [] if experts is None else [experts[places] for places in self._places]
        if not inputs:  # Every sharded rank must run the model, even on a dummy input.
            inputs.append(np.zeros(2, np.int32))
            sources.append(np.zeros(0, np.int64))
            media.append([])
        if any(media) and not transformer.encoder:
            raise RunError("A model of text was given images. Give every role a vision-language model.")
        if transformer.packs:
            states, own = self._packed(inputs, sources, routes, media)
        else:
            states = self._padded(inputs, sources)
            own = np.arange(len(states))

        if isinstance(head := transformer.model.get_output_embeddings(), ValueHead):
            bias = None if head.bias is None else head.bias.float()
            outputs = {"values": F.linear(states.float(), head.weight.float(), bias).sum(1)}
        else:
            targets = targets_of(batch, own, transformer.device)
            if transformer.has_plain_head:
                outputs = self._token_outputs(states, targets)
            else:
                outputs = outputs_from_logits(states, targets)
        return self._completed(outputs, batch, own)

    def chosen_experts(self, batch: TensorDict) -> Tensor:
        """Return the experts that the last call chose, for every token of its micro-batch."""
        assert self.routers
        by_node = self.routers.chosen()
        by_node = (self.ulysses.gathered(by_node) if self.ulysses else by_node).to("cpu", torch.int16)
        chosen = by_node.new_full((len(batch["tokens"]), *by_node.shape[1:]), -1)
        for places, path in zip(self._places, self._paths, strict=False):
            chosen[places] = by_node[path]
        return chosen

    def _token_outputs(self, states: Tensor, targets: Targets) -> dict[str, Tensor]:
        head = self.transformer.head
        keeps_logits = self._tokens <= self.keeps_logits_up_to
        if self.compiled and self.has_triton:
            from rlcore_fsdp import triton_logprobs

            if triton_logprobs.can_score(head, targets):
                return triton_logprobs.token_outputs(states, head, targets, keeps_logits)
        # These logits would be kept in fp32, for which only a CPU's budget has room.
        keeps_logits = keeps_logits and states.is_cpu and targets.top_ids is None
        return token_outputs(states, head, targets, self.compiled, keeps_logits)

    def _completed(self, outputs: dict[str, Tensor], batch: TensorDict, own: np.ndarray) -> dict[str, Tensor]:
        """Add the other Ulysses ranks' outputs, and the balance loss."""
        device = self.transformer.device
        if ulysses := self.ulysses:
            places = to_device(own, device)
            outputs = {name: ulysses.joined(values, places, len(batch["trained"])) for name, values in outputs.items()}
        if self.routers and self.balances and torch.is_grad_enabled():
            balance = balance_loss(self.routers, batch, self._paths, self._share, ulysses)
            outputs["balance"] = ulysses.joined(balance, torch.arange(2, device=device), 2) if ulysses else balance
        return outputs

    def _packed(
        self, inputs: list[np.ndarray], sources: list[np.ndarray], routes: list[np.ndarray], media: list[list[Media]]
    ) -> tuple[Tensor, np.ndarray]:
        """Return the hidden states of the trained tokens that this rank predicts, and those tokens' indices."""
        device = self.transformer.device
        ulysses = self.ulysses
        ranks, rank = (ulysses.size, ulysses.rank) if ulysses else (1, 0)
        kind = self.attention
        keys = inputs
        features, marks = self._encoded(inputs, media)
        if marks:  # Equal tokens of different images must not be shared.
            keys = [np.where(m[:, FEATURE] < 0, ids, ~m[:, FEATURE]) for ids, m in zip(inputs, marks, strict=True)]
        tree, self._paths = pack(inputs, routed_keys(keys, routes) if routes else keys)
        tree = tree.padded(kind.padded_size(len(tree), ranks))

        def layout(window: Window) -> Attention:
            return ulysses.attention(kind(tree, device, window)) if ulysses else kind(tree, device, window)

        self._tokens = size = len(tree) // ranks
        self._share = share = slice(rank * size, (rank + 1) * size)
        ids = to_device(tree.ids[share], device)
        positions = to_device(tree.positions[share], device)
        if self.routers:
            self.routers.replay(routes, self._paths, len(tree), share)
        seen = None
        if features is not None:
            by_node = text_marks(tree.positions)
            by_node[np.concatenate(self._paths)] = np.concatenate(marks)
            seen = MediaInputs.of(by_node[share], features)
            tree = replace(tree, ahead=by_node[:, AHEAD])
        recurrence = self.recurrence(tree, device) if self.transformer.needs.has_state else None
        if recurrence and ulysses:
            recurrence = SplitRecurrence(recurrence, ulysses)
        nodes = np.concatenate([path[source] for path, source in zip(self._paths, sources, strict=True)])
        own = np.flatnonzero(nodes // size == rank)
        compiled = self.compiles_layers
        read = None
        # Routers have to see every token.
        if len(own) and self.transformer.layers.can_narrow(compiled) and not self.routers:
            read = to_device(np.flatnonzero(np.bincount(nodes[own] % size)), device)  # np.unique would be slower.
        recomputed = self._recomputes(size)
        hidden = self.transformer.packed(ids, positions, layout, recurrence, compiled, recomputed, seen, read)
        # Plain indexing has a nondeterministic backward pass.
        return F.embedding(to_device(nodes[own] % size, device), hidden), own

    def _encoded(self, inputs: list[np.ndarray], media: list[list[Media]]) -> tuple[Tensor | None, list[Ints]]:
        """Run the vision encoder on all ranks or on none, so it has a gradient exactly if some rank has an image."""
        if not ((encoder := self.transformer.encoder) and self.all_reduce_max(int(any(media)))):
            return None, []
        items, marks = encoder.mark(inputs, media)
        recomputed = self._recomputes(sum(map(len, inputs)))
        return encoder.features(items, self.ulysses, recomputed, self.all_reduce_max), marks

    def _recomputes(self, tokens: int) -> bool:
        if self.recomputes_together and 0 < self.recomputes_above < math.inf and torch.is_grad_enabled():
            tokens = self.all_reduce_max(tokens)
        return tokens > self.recomputes_above

    def _padded(self, inputs: list[np.ndarray], sources: list[np.ndarray]) -> Tensor:
        """Return the hidden states of the trained tokens, from batches that are padded on the right."""
        transformer = self.transformer
        device = self.transformer.device
        batches = similar_lengths([len(ids) for ids in inputs], transformer.batchable_length)
        # Sharded ranks must run the model equally often.
        idle_passes = self.all_reduce_max(len(batches)) - len(batches)
        self._tokens = sum(map(len, inputs))
        recomputed = self._recomputes(self._tokens)
        states = {}
        for batch in batches:
            rows = transformer.padded(*pad([inputs[index] for index in batch], device), recomputed)
            for index, row in zip(batch, rows, strict=True):
                states[index] = row[to_device(sources[index], device)]
        ordered = [states[index] for index in range(len(inputs))]
        for _ in range(idle_passes):
            ordered.append(transformer.padded(*pad([inputs[0][:2]], device), recomputed)[0, :0])
        return torch.cat(ordered)


def rehearse_training(transformer: Transformer, device: Device) -> None:
    """Start to compile the Triton kernels of attention and of the output layer, while the run goes on starting."""
    if not (transformer.packs and supports(device, DeviceCapability.TRITON)):
        return
    from rlcore_fsdp import triton_attention, triton_logprobs
    from rlcore_fsdp.triton_launch import rehearsing

    with rehearsing(device):
        for shape in {replace(shape, source=0) for shape in transformer.needs.attentions if shape.has_plain_softmax}:
            triton_attention.rehearse(shape, transformer.device, transformer.dtype)
        triton_logprobs.rehearse(transformer.config.vocab_size, transformer.device, transformer.dtype)
