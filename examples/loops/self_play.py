"""Self-play between two policies, each in a session of its own, with rewards that the loop sets.

The game is odds and evens. One player says a few words, and the other hears them and replies. The first player wins if
the two texts have an odd number of letters in all.

python examples/loops/self_play.py OUT [key=value ...]
"""

import sys

import rlcore

SETTINGS = [
    "model.path=HuggingFaceTB/SmolLM2-135M-Instruct",
    "rollout.n=4",
    "rollout.max_new_tokens=4",
    "optim.lr=1e-5",
    "trainer.total_steps=10",
]
OPENINGS = [{"question": f"Name {thing}."} for thing in ("an animal", "a colour")]


def first_player_wins(opening: str, reply: str) -> bool:
    return sum(character.isalpha() for character in opening + reply) % 2 == 1


def play(first: rlcore.Session, second: rlcore.Session) -> tuple[list[rlcore.Group], list[rlcore.Group]]:
    """Let the second player reply several times to each opening. Return both players' groups, with their rewards."""
    opening_groups = first.sample(OPENINGS)
    openings = [episode for group in opening_groups for episode in group.episodes]
    reply_groups = second.sample([{"question": f"I say {each.answer!r}. What do you say?"} for each in openings])
    for opening, replies in zip(openings, reply_groups, strict=True):
        for reply in replies.episodes:
            reply.reward = 0.0 if first_player_wins(opening.answer, reply.answer) else 1.0
        opening.reward = 1 - sum(reply.reward for reply in replies.episodes) / len(replies.episodes)
    return opening_groups, reply_groups


def main(out: str, overrides: list[str]) -> None:
    settings = [*SETTINGS, *overrides]
    with rlcore.Session("grpo", settings) as first, rlcore.Session("grpo", [*settings, "trainer.seed=1"]) as second:
        for step in range(1, first.config.trainer.total_steps + 1):
            shares = []
            for player, groups in zip((first, second), play(first, second), strict=True):
                shares.append(player.forward_backward(groups)["reward/mean"])
                player.optim_step()
            print(f"step {step}: the first player wins {shares[0]:.2f}, and the second {shares[1]:.2f}")
        first.export(f"{out}/first")
        second.export(f"{out}/second")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
