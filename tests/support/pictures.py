"""Episodes with images and videos, and what transformers' own processor and model make of each alone."""

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from rlcore import Request, Sampling
from rlcore.batches import rows_of
from rlcore.config import ModelConfig
from rlcore.episodes import Episode, Group, Prompt, Trajectory
from rlcore.model import Model
from rlcore.model.vision.towers import VIDEO_TYPES
from rlcore.objective import Objective
from rlcore.testing.oracle import Oracle


def picture(seed, height=24, width=32):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def clip(seed, frames=4):
    return [picture(100 * seed + frame, 16, 24) for frame in range(frames)]


def chats(video=True):
    """The parts of prompts. The first two have equal tokens, and the first image comes again elsewhere."""
    images = [
        [picture(0), "Which?"],
        [picture(1), "Which?"],
        ["No picture."],
        ["Two: ", picture(2, 40, 16), " or ", picture(0)],
    ]
    return images + [[clip(1), " and ", picture(3, 16, 16), "?"], [clip(2, 6)]] * video


class VisionOracle(Oracle):
    def __init__(self, folder, **processor_kwargs):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = AutoProcessor.from_pretrained(folder, **processor_kwargs)
        self.ours = Model.open(ModelConfig(str(folder), processor_kwargs=processor_kwargs))
        self.takes_video, self.inputs = self.model.config.model_type in VIDEO_TYPES, {}

    def prompt(self, parts):
        """By rlcore, whose tokens must be the processor's."""
        kinds = ["text" if isinstance(p, str) else "video" if isinstance(p, list) else "image" for p in parts]
        content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images, videos = ([part[kind] for part in content if kind in part] for kind in ("image", "video"))
        given = {"images": [images]} if images else {}
        if videos:
            about = [{"total_num_frames": len(v), "fps": 2.0, "frames_indices": [*range(len(v))]} for v in videos]
            about = [each | {"duration": each["total_num_frames"] / 2} for each in about]
            given |= {"videos": [[np.stack(v) for v in videos]], "video_metadata": about, "do_sample_frames": False}
        inputs = self.processor(text=[text], **given, return_tensors="pt")
        media = [self.ours.vision.read(kind, part) for kind, part in zip(kinds, parts, strict=True) if kind != "text"]
        ids, media, _ = self.ours.vision.expand(self.ours.tokenizer.encode(self.ours.vision.spaced(text)), media)
        assert ids.tolist() == inputs["input_ids"][0].tolist()
        self.inputs[media] = {name: value for name, value in inputs.items() if name != "video_metadata"}
        return Prompt(ids, media=media)

    def prompts(self, video=True):
        parts = chats(video and self.takes_video)
        if self.model.config.model_type == "smolvlm":  # whose processor takes images or videos, never both
            parts = [each[:1] if isinstance(each[0], list) else each for each in parts]
        return [self.prompt(each) for each in parts]

    def groups(self):
        """Of random responses. Each group's last has an image token, as a policy can sample one."""
        draw, groups = np.random.default_rng(0), []
        for prompt in self.prompts():
            trajectories = [Trajectory(prompt.token_ids, prompt.media) for _ in range(2)]
            trajectories[0].add_tokens(draw.integers(2, 258, 3), trained=True)
            trajectories[1].add_tokens([7, self.model.config.image_token_id, *draw.integers(2, 258, 4)], trained=True)
            if len(prompt.media) > 1:  # as when a turn is followed by a tool's image, and then by a turn or none
                trajectories[0].trained[:] = False
                for each in trajectories:
                    each.trained[prompt.media[0].end : prompt.media[1].start] = True
            groups.append(Group(prompt, [Episode([each]) for each in trajectories]))
        return groups

    def logprobs(self, trajectory):
        """The response comes through the cache, since transformers refuses an image token beside an image."""
        inputs = self.inputs[trajectory.media]
        size = inputs["input_ids"].shape[1]
        response = torch.tensor(trajectory.token_ids[size:]).long()
        self.model.model.rope_deltas = None
        first = self.model(**inputs, use_cache=True)
        name = "cache" if "cache" in first else "past_key_values"
        rest = self.model(input_ids=response[None], **{name: first[name]})
        logits, targets = (
            torch.cat([first.logits[0], rest.logits[0, :-1]]),
            torch.tensor(trajectory.token_ids[1:]).long(),
        )
        return logits.log_softmax(1).gather(1, targets[:, None])[trajectory.trained[1:], 0]

    def backward(self, groups):
        """Of the loss that OBJECTIVE has on `rows(groups)`. Returns the log-probabilities."""
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):  # the cache overwrites its states
            each = [self.logprobs(episode.trajectories[0]) for group in groups for episode in group.episodes]
        sum(-0.1 * row.advantage * own.sum() for row, own in zip(rows(groups), each, strict=True)).backward()
        return torch.cat(each).detach()

    @torch.no_grad()
    def gaps(self, requests, outputs):
        gaps = []
        for request, output in zip(requests, outputs, strict=True):
            trajectory = Trajectory(request.token_ids, request.media)
            trajectory.add_generation(output)
            gaps.append((self.logprobs(trajectory) - torch.tensor(output.logprobs)).abs())
        return torch.cat(gaps)


def rows(groups):
    made = rows_of(groups)
    for index, row in enumerate(made):
        row.advantage, row.weight = float(np.cos(index)), 0.1
    return made


def requests_of(prompts, tokens=5, samples=2):
    return [Request(p.token_ids, Sampling(tokens), seed, p.media) for p in prompts for seed in range(samples)]


def _loss(tokens):
    return -tokens.advantages * tokens.logprobs


OBJECTIVE = Objective(_loss)
