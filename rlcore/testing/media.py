"""Makes prompts with images and videos, and scores them with transformers' own processor and model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rlcore.config import ModelConfig
from rlcore.episodes import Media, Prompt, Trajectory
from rlcore.model import Model
from rlcore.testing.vision import tiny_vision_model

_ARCHITECTURE = "qwen3_vl"
_FRAMES = 4


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Turn off TF32 in cuDNN, which would round an encoder's patch embedding even in an fp32 test."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


class MediaOracle:
    """Writes a tiny vision-language model that the component takes, and computes its expected log-probabilities."""

    def __init__(self, folder: Path, component: Any) -> None:
        taken = getattr(component, "image_types", [_ARCHITECTURE])
        self.folder = tiny_vision_model(folder, _ARCHITECTURE if _ARCHITECTURE in taken else min(taken))
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._processor = AutoProcessor.from_pretrained(folder)
        self._opened = Model.open(ModelConfig(str(folder)))
        self._inputs: dict[tuple[Media, ...], dict[str, Any]] = {}

    def prompts(self, kind: str) -> list[Prompt]:
        """Return two prompts with equal tokens, each with another random "image" or "video"."""
        return [self._prompt(kind, seed) for seed in range(2)]

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> torch.Tensor:
        """Return the log-probabilities of the tokens that follow the prompts from `prompts`."""
        found = []
        for trajectory in trajectories:
            inputs = self._inputs[trajectory.media]
            response = torch.tensor(trajectory.token_ids[inputs["input_ids"].shape[1] :]).long()
            self._model.model.rope_deltas = None  # Qwen's models keep these from the last call
            # The response goes through the KV cache, since it may hold an image token that has no image.
            first = self._model(**inputs, use_cache=True)
            rest = self._model(input_ids=response[None], past_key_values=first.past_key_values)
            logits = torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
            found.append(logits.log_softmax(1)[range(len(response)), response])
        return torch.cat(found)

    def _prompt(self, kind: str, seed: int) -> Prompt:
        from PIL import Image  # it comes with the extra `vision`, which the other tests do not need

        pixels = np.random.default_rng(seed).integers(256, size=(_FRAMES, 24, 32, 3), dtype=np.uint8)
        frames = [Image.fromarray(frame) for frame in pixels]
        content = [{"type": kind}, {"type": "text", "text": "What is this?"}]
        text = self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        if kind == "image":
            media = self._opened.vision.read(kind, frames[0])
            inputs = self._processor(text=[text], images=[frames[:1]], return_tensors="pt")
        else:
            media = self._opened.vision.read(kind, frames)
            about = {"total_num_frames": _FRAMES, "fps": 2.0, "frames_indices": list(range(_FRAMES))}
            inputs = self._processor(
                text=[text], videos=[[pixels]], video_metadata=[about], do_sample_frames=False, return_tensors="pt"
            )
        marked = self._opened.tokenizer.encode(self._opened.vision.spaced(text))
        ids, placed, _ = self._opened.vision.expand(marked, [media])
        self._inputs[placed] = {name: value for name, value in inputs.items() if name != "video_metadata"}
        return Prompt(ids, media=placed)
