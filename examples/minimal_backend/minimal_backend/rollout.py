"""A rollout in which requests take turns, a token at a time."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from rlcore import Generation, Request, UsageError
from rlcore.contracts import Bucket, RolloutSetup
from rlcore.weights import require_tensors


@dataclass
class MinimalRollout:
    async def start(self, setup: RolloutSetup) -> None:
        self.device, self.tokenizer, self.version = setup.device.activate(), setup.model.tokenizer, 0
        self.model = AutoModelForCausalLM.from_pretrained(setup.model.settings.path, dtype=torch.float32)
        self.model.to(self.device).requires_grad_(False)
        self.is_open, self.running = asyncio.Event(), 0
        self.is_open.set()

    async def generate(self, request: Request) -> Generation:
        if request.sampling.truncates:
            raise UsageError("rollout=minimal has no top-k or top-p. Unset them.")
        while not self.is_open.is_set():
            await self.is_open.wait()
        self.running += 1
        try:
            return await self._sample(request)
        finally:
            self.running -= 1

    async def update_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        parameters, shapes = dict(self.model.named_parameters()), {}

        def take() -> None:
            for bucket in buckets:
                for name, tensor in bucket.items():
                    shapes[name] = parameters[name].copy_(tensor).shape

        await asyncio.to_thread(take)  # the next bucket can take long to come
        require_tensors("The update", shapes, {name: p.shape for name, p in parameters.items()})
        self.version = version

    async def pause(self) -> None:
        self.is_open.clear()
        while self.running:
            await asyncio.sleep(0)

    async def resume(self) -> None:
        self.is_open.set()

    async def sleep(self) -> None:
        pass  # no cache outlives its request

    async def wake(self) -> None:
        pass

    async def close(self) -> None:
        vars(self).clear()

    async def _sample(self, request: Request) -> Generation:
        sampling, output = request.sampling, Generation([], [], [], "abort")
        generator, ids, cache = torch.Generator().manual_seed(request.seed), request.token_ids.tolist(), None
        while self.is_open.is_set() and output.finish_reason == "abort":  # a pause leaves the output so far
            result = self.model(torch.tensor([ids], device=self.device), past_key_values=cache)
            logprobs = (result.logits[0, -1].cpu() / (sampling.temperature or 1)).log_softmax(0)
            token = int(
                logprobs.exp().multinomial(1, generator=generator) if sampling.temperature else logprobs.argmax()
            )
            ids, cache = [token], result.past_key_values
            output.token_ids.append(token)
            output.logprobs.append(logprobs[token].item())  # after temperature
            output.versions.append(self.version)
            text = self.tokenizer.decode(output.token_ids) if sampling.stop else ""
            if token in sampling.stop_token_ids or any(stop in text for stop in sampling.stop):
                output.finish_reason = "stop"
            elif len(output.token_ids) == sampling.max_new_tokens:
                output.finish_reason = "length"
            await asyncio.sleep(0)
        return output
