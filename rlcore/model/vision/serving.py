"""Prepares images for an inference server, whose own processor must arrive at exactly the trainer's tokens."""

import asyncio
import base64
import functools
import io
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlcore.episodes import Media, Request
from rlcore.errors import RunError
from rlcore.model.vision.processing import Vision

log = logging.getLogger("rlcore")


class ServedImages:
    """Converts requests with images to the form that a server takes, and checks the server's tokens."""

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._has_warned = False
        self._url = functools.lru_cache(64)(self._encode)  # A group's requests arrive together.

    def can_place(self, request: Request) -> bool:
        """Return False if the policy has sampled an image token, which a server would take for another image."""
        text = np.ones(len(request.token_ids), bool)
        for each in request.media:
            text[each.start : each.end] = False
        names = ("image_token_id", "video_token_id", "vision_start_token_id")
        is_clear = not np.isin(request.token_ids[text], [getattr(self._vision.config, n, -1) for n in names]).any()
        if not (is_clear or self._has_warned):
            self._has_warned = True
            log.warning("An episode has an image token in its text. A server cannot continue such episodes: they end.")
        return is_clear

    async def prompt(self, request: Request) -> tuple[list[int], list[str]]:
        """Return the ids with a marker in place of each image's tokens, and the images as data URLs."""
        ids = request.token_ids.tolist()
        for each in reversed(request.media):
            ids[each.start : each.end] = self._vision.marker(each.kind)
        return ids, [await asyncio.shield(self._url(replace(each, start=0))) for each in request.media]

    def check(self, request: Request, found: Sequence[int] | None) -> None:
        """Raise RunError unless the prompt tokens that the server `found` are those of the request."""
        if found != request.token_ids.tolist():
            raise RunError(
                f"The server made other tokens of a prompt with images ({len(found or ())}) than the policy is trained "
                f"on ({len(request.token_ids)}). Give it the model's own processor, with model.processor_kwargs."
            )

    def _encode(self, media: Media) -> asyncio.Future[str]:
        def url() -> str:
            frames, _ = self._vision.frames(media)  # These are the pixels that the policy sees: upright, and on white.
            file = io.BytesIO()
            frames[0].save(file, "png", compress_level=1)
            return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

        return asyncio.ensure_future(asyncio.to_thread(url))
