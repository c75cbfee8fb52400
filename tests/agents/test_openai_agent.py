import asyncio
import json

import openai
import pytest
from stage import Stage, hermes, rendered, rewards, spelled

from rlcore import RunError, UsageError, testing
from rlcore_algos.agents.openai import OpenAiAgent

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
CALL = hermes("weather", city="Zürich").replace("\\u00fc", "ü")


def stage(function, template=None, **options):
    return Stage({"name": "openai", "function": function, **options}, template)


async def ask(client, messages, **options):
    return (await client.chat.completions.create(model="m", messages=messages, **options)).choices[0]


def blocking(base_url, api_key, model, messages):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        assert [each.id for each in client.models.list()] == [model]
        while True:
            message = client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                city = json.loads(call.function.arguments)["city"]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"})


async def streaming(client, messages):
    while True:
        options = {"model": "m", "messages": messages, "tools": TOOLS, "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(**options) as stream:
            completion = await stream.get_final_completion()
        assert completion.usage.completion_tokens
        if completion.choices[0].finish_reason != "tool_calls":
            return None
        messages.append((message := completion.choices[0].message).model_dump())
        for call in message.tool_calls:
            content = [{"type": "text", "text": f"Rain in {json.loads(call.function.arguments)['city']}"}]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})


class TestAgent(testing.AgentSuite):
    component = OpenAiAgent(blocking)


@pytest.mark.parametrize("function", [blocking, streaming])
@pytest.mark.parametrize("template", [None, "qwen3"])
def test_a_loop_of_tool_calls_is_one_exact_trajectory(function, template):
    played, thought = stage(function, template), "<think>\nHm.\n</think>\n\n" if template else ""
    episode = played.play(thought + CALL, f"{thought}{CALL}\n{CALL}", "Wet")
    assert (len(episode.trajectories), episode.response, episode.finish_reason) == (1, "Wet", "stop")
    assert played.contexts[2] == rendered(episode.messages[:-1], TOOLS if template else None)
    assert played.contexts[2].count("<tool_response>\nRain in Zürich\n") == 3 and "Tells it." in played.contexts[0]
    assert episode.metrics == {"turns": 3, "tool_calls": 3, "malformed_calls": 0}


def test_other_histories_begin_trajectories_and_repeated_ones_branch():
    async def explore(client, messages, add_reward):
        first, second = await ask(client, messages), await ask(client, messages)
        onward = [*messages, second.message, {"role": "user", "content": "More"}]
        await ask(client, onward)
        add_reward(2)
        await ask(client, onward)
        await ask(client, [{"role": "user", "content": f"Summary: {first.message.content}"}])
        several = await client.chat.completions.create(model="m", messages=messages, n=2)
        return several.choices[1].message.content

    played = stage(explore)
    episode = played.play("one", "two", "three", "four", "five", "six", "seven")
    assert [int(each.trained.sum()) for each in episode.trajectories] == [4, 10, 5, 5, 4, 6]
    assert len({request.seed for request in played.requests}) == 7 and played.contexts[2] == played.contexts[3]
    assert episode.trajectories[1].turn_rewards == ((10, 2),) == tuple(rewards(episode))
    assert episode.response == "seven" and "turn_rewards" in played.agent.supports


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_a_history_of_calls_that_the_model_never_made(template):
    async def primed(client, messages):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]
        await ask(client, messages, tools=TOOLS)

    (played := stage(primed, template)).play("Dry")
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nSun\n</tool_response>" in played.contexts[0]


def test_max_tokens_and_stop_hold_and_other_sampling_is_ignored_with_one_warning(caplog):
    async def limited(client, messages):
        short = await ask(client, messages, max_tokens=3, temperature=0, top_p=0.1)
        cut = await ask(client, messages, stop="Obs:", temperature=0.5)
        bad = await ask(client, [*messages, cut.message, {"role": "user", "content": "Go"}], tools=TOOLS)
        with pytest.raises(openai.BadRequestError, match="max_tokens"):
            await ask(client, messages, max_tokens=0)
        return repr([(each.message.content, each.finish_reason) for each in (short, cut, bad)])

    played = stage(limited)
    episode = played.play("abcdef", "Act Obs: made up", "<tool_call>{")
    assert episode.response == repr([("abc", "length"), ("Act ", "stop"), ("<tool_call>{", "stop")])
    assert {(each.sampling.temperature, each.sampling.top_p) for each in played.requests} == {(1, 1)}
    assert caplog.text.count("endpoint ignores") == 1 and "temperature, top_p" in caplog.text
    assert "Obs:" not in played.contexts[2] and episode.metrics["malformed_calls"] == 1


async def crowd(client, messages):
    await asyncio.gather(*(ask(client, messages) for _ in range(6)))


async def stubborn(client, messages):
    while True:
        await asyncio.gather(ask(client, messages), return_exceptions=True)


async def parsing(client, messages):
    json.loads((await ask(client, messages * 2, n=3)).message.content)


@pytest.mark.parametrize("function", [crowd, stubborn, parsing])
def test_a_spent_budget_truncates_the_episode(function):
    played = stage(function)
    assert played.play("0123456789", budget=25).finish_reason == "length" and len(played.sampled) == 25


def test_a_key_serves_only_its_own_episode_while_that_lasts():
    clients = []

    async def keep(client, messages):
        clients.append(client)
        await ask(client, messages)

    played = stage(keep)

    async def twice():
        for _ in range(2):
            await played.agent(played.prompts[0], played.policy(["a"]))
        async with openai.AsyncOpenAI(base_url=clients[0].base_url, api_key=clients[0].api_key) as late:
            with pytest.raises(openai.AuthenticationError):
                await ask(late, [{"role": "user", "content": "Late"}])

    played.run(twice())
    assert clients[0].api_key != clients[1].api_key and clients[0].base_url.host == "127.0.0.1"
    assert played.sampled == [*spelled("a"), 2] * 2


def test_errors_come_out_as_themselves():
    async def faulty(client, messages):
        await ask(client, messages)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        stage(faulty).play("a")
    with pytest.raises(RunError, match="gone"):
        stage(stubborn).play(RunError("The rollout is gone."))
    with pytest.raises(ValueError, match="never reached base_url"):
        stage(lambda base_url, api_key: "a").play("a")
    with pytest.raises(UsageError, match="needs question"):
        stage(lambda client, question: "a")
