"""Tracks a request while it is being answered."""

import math
from typing import Any

from rlcore import Generation, Request, RunError
from rlcore.episodes import Ids


class Sequence:
    """Holds a request and its output so far, and decides when it is done."""

    def __init__(self, request: Request, tokenizer: Any, version: int) -> None:
        self.request = request
        self.sampling = request.sampling
        self.output = Generation([], [], [], "abort", [] if self.sampling.return_kept_ids else None)
        self.done = False
        self._tokenizer = tokenizer
        self._version = version
        # A stop string spans at most a token a byte. One more, since a decoder may strip the first space.
        self._tail = max((len(text.encode()) + 1 for text in self.sampling.stop), default=0)

    def append(self, token: int, logprob: float, kept: Ids | None) -> None:
        """Add a sampled token, and finish at a stop token, a stop string or the length limit."""
        if math.isnan(logprob):
            raise RunError("The model's logits are not finite. Lower optim.lr, or try model.dtype=float32.")
        output = self.output
        output.token_ids.append(token)
        output.logprobs.append(logprob)
        output.versions.append(self._version)
        if output.kept_ids is not None and kept is not None:
            output.kept_ids.append(kept)
        if token in self.sampling.stop_token_ids or (self._tail and self._has_stop_string()):
            self.done = True
            output.finish_reason = "stop"
        elif len(output.token_ids) >= self.sampling.max_new_tokens:
            self.done = True
            output.finish_reason = "length"

    def _has_stop_string(self) -> bool:
        text = self._tokenizer.decode(self.output.token_ids[-self._tail :])
        return any(stop in text for stop in self.sampling.stop)
