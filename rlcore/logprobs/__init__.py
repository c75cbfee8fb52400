"""Computes log-probabilities and entropy from hidden states a chunk at a time, so the full logits need not exist."""

from rlcore.logprobs.chunked import chunk_rows, chunk_size, from_logits, outputs_from_logits, token_outputs
from rlcore.logprobs.head import Head, add_product, raw_logits
from rlcore.logprobs.targets import Extras, Targets

__all__ = [
    "Extras",
    "Head",
    "Targets",
    "add_product",
    "chunk_rows",
    "chunk_size",
    "from_logits",
    "outputs_from_logits",
    "raw_logits",
    "token_outputs",
]
