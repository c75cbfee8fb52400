"""Tokenises trained turns, such that each follows the very tokens that its prompt has when it is served.

A tokenizer may join the end of a prompt with the start of the turn, or cut it differently. Such a turn gets a sequence
of its own. All others share the sequence of the last turn that begins with their text.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from rlcore.data.chat import Chat
from rlcore.data.turns import Turn
from rlcore.episodes import Media, Trajectory


@dataclass
class Text:
    """A text to tokenise, with the trained turns that lie in it."""

    text: str
    turns: list[Turn]
    is_rendered: bool = True  # A chat template rendered it, and wrote its own BOS token.
    media: list[Media] = field(default_factory=list)


def shared_texts(turns: list[Turn]) -> list[Text]:
    """Group turns into as few texts as possible.

    That is one text, unless the template rewrites earlier turns, for example by dropping their reasoning.
    """
    texts: list[Text] = []
    for turn in reversed(turns):
        own = turn.text[: turn.end]
        host = next((later for later in texts if later.text.startswith(own)), None)
        if host is None:
            host = Text(turn.text, [], media=turn.media)
            texts.append(host)
        host.turns.insert(0, replace(turn, text=host.text))
    return texts[::-1]


def shortened(text: Text, chat: Chat, limit: int) -> Text:
    """Cut off most of what lies beyond `limit` tokens, if the text is so long that tokenising could exhaust memory."""
    first, last = chat.window(text.text, limit)
    if last - first == len(text.text) or text.media:
        return text
    kept = text.text[first:last]
    turns = [Turn(kept, max(turn.start - first, 0), min(turn.end, last) - first) for turn in text.turns]
    # If no turn is left, an empty one still lets the length check see the text.
    turns = [turn for turn in turns if turn.start < turn.end] or [Turn(kept, len(kept), len(kept))]
    return Text(kept, turns, text.is_rendered)


class TokenisedTexts:
    """Tokenises many texts at once, which a tokenizer does in parallel."""

    def __init__(self, texts: list[Text], chat: Chat) -> None:
        self._chat = chat
        self._encoded = {}
        tails = []
        added = np.array(list(chat.tokenizer.added_tokens_decoder))
        encoded = chat.encode_with_spans([text.text for text in texts], [text.is_rendered for text in texts])
        for text, (ids, spans) in zip(texts, encoded, strict=True):
            # No token spans an added one, so a prompt's tokens can differ only after the last of those.
            anchors = np.flatnonzero(np.isin(ids, added) & (spans[:, 1] > 0))
            starts = [_tail_start(turn, anchors, spans) for turn in text.turns]
            self._encoded[id(text)] = ids, spans, starts
            tails += [_tail(text, turn, start) for turn, start in zip(text.turns, starts, strict=True)]
        tails = list(dict.fromkeys(tails))
        self._tails = dict(zip(tails, chat.encode(*map(list, zip(*tails, strict=True))), strict=True))

    def trajectories(self, text: Text) -> list[Trajectory]:
        """Return the sequences to train on for one of the texts, with the tokens of its turns marked as trained."""
        ids, spans, starts = self._encoded[id(text)]
        if self._chat.is_escaped(text.text):
            return [self._apart(self._chat.encode_apart(text.text[: turn.start]), turn) for turn in text.turns]
        found = []
        trained = np.zeros(len(ids), bool)
        for turn, start in zip(text.turns, starts, strict=True):
            prompt = ids[: start[0]] + self._tails[_tail(text, turn, start)]
            if ids[: len(prompt)] == prompt:
                trained[len(prompt) :] |= spans[len(prompt) :, 0] < turn.end
            else:
                found.append(self._apart(prompt, turn))
        if len(found) < len(text.turns):
            found.append(self._expanded(ids, trained, text.media))
        return found

    def _apart(self, prompt: list[int], turn: Turn) -> Trajectory:
        ids = prompt + self._chat.encode_apart(turn.text[turn.start : turn.end], is_start=False)
        return self._expanded(ids, np.arange(len(ids)) >= len(prompt), turn.media)

    def _expanded(self, ids: list[int], trained: np.ndarray, media: list[Media]) -> Trajectory:
        expanded, placed, sources = self._chat.expand(ids, media)
        trajectory = Trajectory(expanded, placed)
        trajectory.trained = trained[sources].copy()
        for each in placed:
            trajectory.trained[each.start : each.end] = False
        return trajectory


def _tail_start(turn: Turn, anchors: np.ndarray, spans: np.ndarray) -> tuple[int, int]:
    """Return the token index and text position of the last added token in the turn's prompt, or (0, 0) if none."""
    earlier = anchors[spans[anchors, 1] <= turn.start]
    return (int(earlier[-1]), int(spans[earlier[-1], 0])) if len(earlier) else (0, 0)


def _tail(text: Text, turn: Turn, start: tuple[int, int]) -> tuple[str, bool]:
    """Return the end of the turn's prompt, and whether it is to be tokenised without a BOS token."""
    index, position = start
    return text.text[position : turn.start], text.is_rendered or index > 0
