"""The event loop's time for a turn of the agent `tool`, with a rollout and a tool that answer at once.

python benchmarks/agent_turns.py [key=value ...]
"""

import asyncio
import json
import sys
import time

from rlcore import Generation, Policy, Request, Sampling
from rlcore.agents.selection import Agents
from rlcore.config import compose
from rlcore.data.chat import Chat
from rlcore.data.prompts import load_prompts
from rlcore.model import Model

EPISODES, TURNS = 4096, 4


async def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def main() -> None:
    settings = {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train_files": [{"question": f"What is {n} + 1 + 2 + 3?"} for n in range(EPISODES // 8)],
        "agent": "tool",
        "agent.tools": [add],
    }
    config = compose("grpo", settings | dict(argument.split("=", 1) for argument in sys.argv[1:]))
    model = Model.open(config.model)
    (agents := Agents(config, model)).prepare()
    prompts, tokenizer = load_prompts("train", config.data, model, agents), model.tokenizer
    call = f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': {'a': 1, 'b': 2}})}\n</tool_call>"
    script = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in [*[call] * (TURNS - 1), "It is 6."]]
    chat, sampling = Chat(tokenizer, config.data, model.vision), Sampling(512, stop_token_ids=(tokenizer.eos_token_id,))

    def policy(seed: int) -> Policy:
        replies = iter(script)

        async def request(_: Request) -> Generation:
            await asyncio.sleep(0)
            return Generation(ids := next(replies), [-1.0] * len(ids), [0] * len(ids), "stop")

        return Policy(request, tokenizer, sampling, model.context_length, seed, chat=chat)

    async def play() -> None:
        start = time.process_time()
        played = await asyncio.gather(*(agents.of(p)(p, policy(i)) for i, p in enumerate(prompts * 8)))
        spent = time.process_time() - start
        assert all(each.metrics["turns"] == TURNS and len(each.trajectories) == 1 for each in played)
        print(f"{1000 * spent / EPISODES / TURNS:.2f} ms a turn, over {EPISODES} concurrent episodes of {TURNS} turns")
        await agents.close()

    asyncio.run(play())


if __name__ == "__main__":
    main()
