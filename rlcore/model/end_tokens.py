"""Finds the token with which a model ends its turn, and checks whether that token was ever trained."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch

from rlcore.weights.tensor_files import StoredTensor, slabs

_ANSWER = "Seven"
_ALIKE = 0.02  # This is a share of the median row norm. Trained rows differ by far more.


def end_of_turn(tokenizer: Any) -> int | None:
    """Return the special token that the chat template writes directly after an assistant's text, or None."""
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": _ANSWER}]
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    for messages in (chat, in_parts):
        with suppress(Exception):  # There is no template, or it takes only the other form.
            _, answer, rest = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(_ANSWER)
            if answer:
                added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
                found = [text for text in added if text.strip() and rest.lstrip().startswith(text)]
                return added[max(found, key=len)] if found else None
    return None


def count_twins(output_layer: StoredTensor, ids: Collection[int]) -> dict[int, int]:
    """Count, for each token, the others with nearly the same row in the output layer, as untrained tokens have.

    No hidden state can make such a token more likely than its twins.
    """
    rows = torch.cat([output_layer.rows(index, index + 1) for index in ids]).float()
    distances = []
    norms = []
    for slab in slabs(output_layer):
        distances.append(torch.cdist(rows, slab.float(), compute_mode="donot_use_mm_for_euclid_dist"))
        norms.append(slab.float().norm(dim=1))
    is_twin = torch.cat(distances, 1) < _ALIKE * torch.cat(norms).median()
    return dict(zip(ids, (is_twin.sum(1) - 1).clamp(min=0).tolist(), strict=True))
