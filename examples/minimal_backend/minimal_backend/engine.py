"""An engine for one worker and a dense model: a sequence at a time, in fp32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from transformers import AutoModelForCausalLM

from rlcore import UsageError
from rlcore.batches import per_token
from rlcore.contracts import Bucket, EngineLayout, EngineSetup, EngineState, Metrics
from rlcore.logprobs import Targets, from_logits
from rlcore.objective import Objective
from rlcore.weights import View, in_buckets


@dataclass
class MinimalEngine:
    supports = frozenset({"entropy"})  # rlcore refuses what is not declared, such as LoRA or top-k

    def start(self, setup: EngineSetup) -> EngineLayout:
        if torch.distributed.is_initialized():
            raise UsageError("engine=minimal does not add up gradients over workers. Run it on one.")
        self.device, self.optim = setup.device.activate(), setup.optim
        self.model = AutoModelForCausalLM.from_pretrained(setup.model.path, dtype=torch.float32).to(self.device)
        self.parameters = dict(self.model.named_parameters())  # in a dense model, named as in its files
        if optim := setup.optim:  # or else it is frozen, as a reference is
            decays = [
                {"params": [p], "weight_decay": optim.weight_decay * (p.ndim > 1)} for p in self.model.parameters()
            ]
            self.adam = torch.optim.AdamW(decays, optim.lr, optim.betas, optim.eps)
            for p in self.model.parameters():  # now, so that a checkpoint has somewhere to go
                self.adam.state[p] = {"step": torch.zeros(()), "exp_avg": 0 * p.data, "exp_avg_sq": 0 * p.data}
        return EngineLayout(max_tokens_per_micro_batch=2048)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[TensorDict]) -> list[TensorDict]:
        return [self._score(batch).cpu() for batch in micro_batches]

    def forward_backward(self, micro_batches: Sequence[TensorDict], objective: Objective) -> list[Metrics]:
        reports = []
        for batch in micro_batches:
            loss, totals = objective(batch, self._score(batch))  # weighted already, so gradients only add up
            if loss.requires_grad:
                loss.backward()
            reports.append({name: total.item() for name, total in totals.items()})
        return reports

    def step(self, lr: float) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.optim.clip_grad or math.inf).item()
        if math.isfinite(norm):
            for group in self.adam.param_groups:
                group["lr"] = lr
            self.adam.step()
        self.adam.zero_grad()
        return norm

    def weights(self, bucket_bytes: float) -> Iterator[Bucket]:
        return in_buckets(((name, p.detach()) for name, p in self.parameters.items()), bucket_bytes)

    def gradients(self, bucket_bytes: float) -> Iterator[Bucket]:
        return in_buckets(((name, p.grad) for name, p in self.parameters.items()), bucket_bytes)

    def state(self) -> EngineState:
        moments = {f"{name}/{key}": t for name, p in self.parameters.items() for key, t in self.adam.state[p].items()}
        views = {name: {name: View(tuple(p.shape), p.stride(), 0)} for name, p in self.parameters.items()}
        return EngineState({name: p.detach() for name, p in self.parameters.items()}, moments, views)

    def state_changed(self) -> None:
        pass  # there is no copy in a lower precision to refresh

    def close(self) -> None:
        vars(self).clear()

    def _score(self, batch: TensorDict) -> TensorDict:
        """A micro-batch is flat, and may be empty."""
        ids, trained = batch["tokens", "ids"].long().to(self.device), batch["tokens", "trained"]
        lengths = batch["sequences", "length"].tolist()
        parts = [torch.zeros(0, self.model.config.vocab_size, device=self.device)]
        for own, mask in zip(ids.split(lengths), trained.split(lengths), strict=True):
            parts.append(self.model(own[None]).logits[0, :-1][mask[1:]])  # a token is predicted from the one before
        temperature = per_token(batch, batch["sequences", "temperature"]).to(self.device)
        logprobs, entropy = from_logits(torch.cat(parts), Targets(ids[trained], temperature))
        return TensorDict({"logprobs": logprobs, "entropy": entropy}, [len(logprobs)])
