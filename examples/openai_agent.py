"""An agent on the openai client, which drafts an answer and then checks it.

rlcore run quickstart agent=openai agent.function=examples/openai_agent.py:solve rollout.max_new_tokens=24
"""

from openai import AsyncOpenAI


async def solve(client: AsyncOpenAI, model: str, messages: list) -> str | None:
    draft = await client.chat.completions.create(model=model, messages=messages, max_tokens=16)
    messages += [draft.choices[0].message, {"role": "user", "content": "Check it, and give the number alone."}]
    final = await client.chat.completions.create(model=model, messages=messages, max_tokens=4)
    return final.choices[0].message.content
