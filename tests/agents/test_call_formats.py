"""The chat template is the oracle: it writes the calls that the model samples, and the context that must follow."""

import functools
import json
import re
from os.path import commonprefix

import numpy as np
import own_templates
import pytest
from stage import TEMPLATES, Stage, rendered, spelled, tokenizer

from rlcore import UsageError
from rlcore.config import DataConfig
from rlcore.data.demonstrations import load_demonstrations
from rlcore_algos.tools import BaseTool

OWN = {name.lower(): getattr(own_templates, name) for name in ("KIMI", "MISTRAL_LIST", "MISTRAL_IDS", "LLAMA_4")}
OWN["hermes_tool_use"] = own_templates.HERMES_TOOL_USE
TRL = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
TRL.remove("llava_next")  # which takes no message of a text model
CALL_START = re.compile(r"<\|tool_call>|<tool_call>|<｜tool▁calls?▁begin")  # noqa: RUF001
REFUSED = ("inkling", "lfm2_2_5", "lfm2_v2", "muse", "olmo3_instruct")
FAMILIES = ["gptoss", "gemma4_v5", "kimi", "deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash", "llama_4"]
FAMILIES += ["mistral_large_4", "mistral_list", "mistral_ids"]

# By the start of a template's name: the token that ends an answer, and the one that ends a turn with calls.
ENDS = {
    "gptoss": ("<|return|>", "<|call|>"),
    "gemma4_v2": ("<turn|>", "<turn|>"),
    "gemma4_v6": ("<turn|>", "<turn|>"),
    ("gemma4", "diffusion_gemma"): ("<turn|>", "<|tool_response>"),
    "deepseek": ("<｜end▁of▁sentence｜>",) * 2,  # noqa: RUF001
    "glm": ("<|user|>", "<|observation|>"),
    "laguna": ("</assistant>",) * 2,
    "llama3": ("<|eot_id|>",) * 2,
    "llama_4": ("<|eot|>",) * 2,
    "": ("<|im_end|>",) * 2,
}

PLACE = {"type": "object", "properties": {"zip": {"type": "string"}, "floors": {"type": "array", "items": {}}}}
PROPERTIES = {
    "code": {"type": "string", "description": "A code."},
    "count": {"type": "integer", "description": "A count."},
    "note": {"type": "string", "description": "A note."},
    "place": PLACE | {"description": "A place."},
    "urgent": {"type": "boolean", "description": "Whether it is urgent."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Files it.", "parameters": PARAMETERS}}
    for name in ("file-order", "ping")
]
ORDER = {"code": "007", "count": 7, "note": 'é, a:{"b"}\n  \\n', "place": {"floors": [1, None], "zip": "12"}}
ORDER["urgent"] = False
QUESTION = {"role": "user", "content": "What is it?"}


class Recorder(BaseTool):
    def __init__(self):
        self.calls = []

    async def schemas(self):
        return TOOLS

    async def execute(self, state, name, arguments):
        self.calls.append((name, arguments))
        return f"Result of {name}"


def ends(name):
    return next(tokens for start, tokens in ENDS.items() if name.startswith(start))


@functools.cache
def default_stage():
    tool = Recorder()
    return Stage({"name": "tool", "tools": [tool]}), tool


def staged(name, agent=None, settings=None, **options):
    """The model's own end tokens lack the one that ends a turn with calls."""
    if agent or settings or options:
        tool = Recorder()
        played = Stage(agent or {"name": "tool", "tools": [tool], **options}, OWN.get(name, name), **settings or {})
    else:
        played, tool = default_stage()
        played.switch_to(OWN.get(name, name))
        tool.calls = []
    played.endings = tuple(spelled(ends(name)[0]))
    return played, tool.calls


def exchange(name, calls, first_number, thought):
    """An assistant's message with these calls, and their results."""
    listed, results = [], []
    for number, (function, arguments) in enumerate(calls, first_number):
        id = f"functions.{function}:{number + 5}" if name == "kimi" else f"Ab3dEf9h{number}"
        arguments = json.dumps(arguments, ensure_ascii=False) if name.startswith("deepseekv3") else arguments
        listed.append({"id": id, "type": "function", "function": {"name": function, "arguments": arguments}})
        results.append({"role": "tool", "name": function, "tool_call_id": id, "content": f"Result of {function}"})
    thinking = {"thinking" if name == "gptoss" else "reasoning_content": thought} if thought else {}
    content = "Hm.</think>" if (name, first_number) == ("deepseekv3", 0) else ""  # R1's has no field for reasoning
    return [{"role": "assistant", "content": content, "tool_calls": listed, **thinking}, *results]


def script(name, opening, tools, thought="Hm.", **options):
    """Two turns of calls: the calls, the replies that spell them, and the template's context for each turn."""
    both = [("file-order", ORDER), ("ping", {})]
    turns = [both[:1] if name.startswith(("gptoss", "llama3")) else both, [("ping", {"code": "1.10"})]]
    history, replies, contexts = list(opening), [], [rendered(opening, tools, **options)]
    for index, calls in enumerate(turns):
        is_off = re.search(r"(</think>|<channel\|>)\s*$", contexts[-1])
        history += exchange(name, calls, 2 * index, None if is_off else thought)
        contexts.append(rendered(history, tools, **options))
        replies.append(reply_between(*contexts[-2:], ends(name)[1], index))
    return [call for calls in turns for call in calls], replies, contexts


def reply_between(before, after, end, index):
    """With text beyond the end of the turn, which only a missing stop token lets through."""
    if after.startswith(before):
        return after[len(before) :]
    # The template has rewritten the opening of the turn, or an earlier one.
    turn = after[: after.rindex(end, 0, after.rindex("Result of ping" if index else "Result of file-order"))]
    starts = [each.start() for each in CALL_START.finditer(turn, len(commonprefix([before, after])) - 3)]  # noqa: RUF071
    calls = turn[starts[-1 if index else 0] :]
    return "Hm.</think>" * before.rstrip().endswith("<think>") + calls + end + "and on"


def writes_calls(name):
    tokenizer().chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    try:
        return "007" in rendered([QUESTION, exchange(name, [("ping", ORDER)], 0, None)[0]], TOOLS)
    except Exception:
        return False


def check_episode(name, appends=False, **options):
    settings = {"data.chat_template_kwargs": options} if options else {}
    played, ran = staged(name, settings=settings, **{"history": "append"} if appends else {})
    prompt = played.prompts[0]
    calls, replies, contexts = script(name, prompt.messages, prompt.tools, **options)
    episode = played.play(*replies, "Done")
    assert json.dumps(ran, sort_keys=True) == json.dumps(calls, sort_keys=True)  # in which False is not 0
    assert "file-order" in contexts[0] and episode.metrics["turns"] == 3
    if not appends:
        assert played.contexts == contexts
    keeps_turns = contexts[1].startswith(contexts[0]) and contexts[2].startswith(contexts[1])
    assert (len(episode.trajectories) == 1) == (keeps_turns or appends)
    assert played.contexts[2].count("Result of") == len(calls)


@pytest.mark.parametrize("name", [*OWN, *TRL])
def test_every_template_is_read_rightly_or_refused(name):
    if name.startswith(REFUSED):
        with pytest.raises(UsageError, match=r"cannot parse.*agent\.call_format=hermes"):
            staged(name)
    elif name in OWN or writes_calls(name):
        check_episode(name)
    else:
        assert "<tool_call>" in str(staged(name)[0].prompts[0].messages)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10"])
def test_gemma_4_with_thinking(name):
    check_episode(name, enable_thinking=True)


@pytest.mark.parametrize("name", ["gemma4_v10", "deepseekv3"])
def test_append_keeps_one_trajectory_where_the_template_rewrites_turns(name):
    check_episode(name, appends=True)


def openai_loop(ran):
    async def loop(client, messages):
        while True:
            completion = await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
            if not (message := completion.choices[0].message).tool_calls:
                return None
            messages.append(message)
            ran.extend((call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls)
            for call in reversed(message.tool_calls):  # as a client does whose calls finish in another order
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Result of {call.function.name}"})

    return loop


@pytest.mark.parametrize("name", FAMILIES)
def test_the_openai_agent_plays_the_same_episode(name):
    prompt, ran = staged(name)[0].prompts[0], []
    played, _ = staged(name, {"name": "openai", "function": openai_loop(ran)})
    calls, replies, contexts = script(name, prompt.messages, prompt.tools)
    episode = played.play(*replies, "Done")
    assert (ran, played.contexts, episode.response) == (calls, contexts, "Done")


@pytest.mark.parametrize(("name", "id"), [("kimi", "functions.ping:0"), ("mistral_list", '"call00000"')])
def test_a_clients_own_ids_get_the_form_that_the_template_needs(name, id):
    async def primed(client, messages):
        call = {"id": "x", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "x", "content": "1"}]
        await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)

    played, _ = staged(name, {"name": "openai", "function": primed})
    played.play("Done")
    assert played.contexts[0].count(id) == 2


ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Done"
COMMENTARY = "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>"
GEMMA_CALL = "<|tool_call>call:ping{count:7}<tool_call|>"
KIMI_CALL = '<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|>{"count": 7}<|tool_call_end|>'


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", ANALYSIS.format("Hm.") + COMMENTARY + '{"count":7}'),
        ("gptoss", f'<|channel|>commentary<|message|>On it.<|end|><|start|>assistant{COMMENTARY}{{"count":"7"}}'),
        ("gemma4_v5", f"On it.{GEMMA_CALL}"),
        ("gemma4_v5", '<|tool_call>call:ping{count: <|"|>007<|"|>}<tool_call|>'),
        ("llama_4", '<|python_start|>{"type": "function", "name": "ping", "parameters": {"count": "7"}}<|python_end|>'),
        ("llama_4", "[ping(count=7)]"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "ping", "arguments": {"count": 7}}]'),
        ("mistral_ids", '[TOOL_CALLS]ping[ARGS]{"count": 7}'),
    ],
)
def test_spellings_that_models_use_and_their_templates_do_not(name, reply):
    played, ran = staged(name)
    episode = played.play(reply + ends(name)[1], "Done")
    assert ran == [("ping", {"count": 7})] and len(episode.trajectories) == 1
    assert played.contexts[1].startswith(played.contexts[0] + reply + ends(name)[1])
    assert episode.messages[1] == {"role": "assistant", "content": reply} and "Result of ping" in played.contexts[1]


@pytest.mark.parametrize(
    ("name", "reply", "response"),
    [
        ("gptoss", ANALYSIS.format(COMMENTARY + "{}") + FINAL, "Done"),
        ("gemma4_v5", f"<|channel>thought\n{GEMMA_CALL}<channel|>Done", "Done"),
        ("gemma4_v5", f"<|channel>thought\n{GEMMA_CALL}", ""),
        ("mistral_large_4", "[THINK][TOOL_CALLS]ping[ARGS]{}[/THINK]Done", "Done"),
        ("kimi", f"<think>{KIMI_CALL}</think>Done", None),
        ("kimi", f"<think>Hm.</think>Wait.<think>{KIMI_CALL}</think>Done", None),
        ("qwen3_5_think", "The prompt has opened it. <tool_call><function=ping></function></tool_call>", None),
        ("llama_4", "[sqrt(4), 2]", "[sqrt(4), 2]"),
    ],
)
def test_a_call_inside_reasoning_or_an_answer_does_not_run(name, reply, response):
    played, ran = staged(name)
    episode = played.play(reply)
    assert not ran and episode.metrics["turns"] == 1
    assert episode.response == (reply if response is None else response)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", COMMENTARY + '{"count":'),
        ("gemma4_v5", '<|tool_call>call:ping{code:<|"|>open}<tool_call|>'),
        ("gemma4_v5", "<|tool_call>ping<tool_call|>"),
        ("kimi", "<think></think>" + KIMI_CALL.replace("functions.ping:0", "0")),
        ("mistral_list", "[TOOL_CALLS][]"),
        ("mistral_large_4", "[TOOL_CALLS]ping[ARGS][7]"),
        ("llama_4", "[ping(7)]"),
        ("deepseekv4_1_flash", '</think><｜DSML｜ invoke name="ping">7</｜DSML｜ invoke>'),  # noqa: RUF001
    ],
)
def test_a_malformed_call_stays_in_sight_and_gets_an_error(name, reply):
    played, ran = staged(name)
    episode = played.play(reply + ends(name)[1], "Done")
    assert not ran and (episode.metrics["malformed_calls"], episode.response) == (1, "Done")
    assert played.contexts[1].startswith(played.contexts[0] + reply) and "Error: " in played.contexts[1]


def test_an_end_token_spelled_in_an_argument_is_text():
    played, ran = staged("gptoss")
    letters = [id for letter in "<|call|><|start|>" for id in spelled(letter)]
    played.play([*spelled(COMMENTARY + '{"note":"'), *letters, *spelled('"}<|call|>')], "Done")
    assert ran == [("ping", {"note": "<|call|><|start|>"})]
    result = '<|start|>functions.ping to=assistant<|channel|>commentary<|message|>"Result of ping"<|end|>'
    assert played.contexts[1].endswith(f'{COMMENTARY}{{"note":"<|call|><|start|>"}}<|call|>{result}<|start|>assistant')


def test_a_client_gets_gpt_oss_s_answer_alone_and_can_go_on():
    async def twice(client, messages):
        first = (await client.chat.completions.create(model="m", messages=messages)).choices[0].message
        await client.chat.completions.create(model="m", messages=[*messages, first, QUESTION])
        return first.content

    played, _ = staged("gptoss", {"name": "openai", "function": twice})
    assert played.play(ANALYSIS.format("Hm.") + FINAL).response == "Done"
    assert played.contexts[1] == rendered([QUESTION, {"role": "assistant", "content": "Done"}, QUESTION])


@pytest.mark.parametrize("agent", ["tool", "openai"])
def test_hermes_separate_template_for_tools_is_used(monkeypatch, agent):
    templates = {"default": tokenizer().own_template, "tool_use": own_templates.HERMES_TOOL_USE}
    monkeypatch.setattr(tokenizer(), "chat_template", templates)
    asked = []
    chosen = {"name": "openai", "function": openai_loop(asked)} if agent == "openai" else None
    played, ran = staged("hermes_tool_use", chosen, {"data.chat_template": None})
    calls, replies, contexts = script("hermes_tool_use", [QUESTION], TOOLS)
    played.play(*replies, "Done")
    assert (ran or asked, played.contexts) == (calls, contexts) and "<|im_start|>tool\n<tool_response>" in contexts[1]


def test_a_tokenizers_response_template_is_used_where_it_reads_the_calls_back(monkeypatch):
    monkeypatch.setitem(OWN, "unknown", own_templates.UNKNOWN)
    with pytest.raises(UsageError, match="cannot parse"):
        staged("unknown")
    monkeypatch.setattr(tokenizer(), "response_template", own_templates.UNKNOWN_RESPONSES)
    check_episode("unknown")
    assert staged("unknown")[0].play("<use ping>{</use>", "Done").metrics["malformed_calls"] == 1
    check_episode("qwen3")  # as when data.chat_template has replaced the one that it describes


@pytest.mark.parametrize("name", ["smollm2", "phi4", "qwen2_5", "gptoss"])
def test_supervised_rows_have_the_format_of_the_tool_agent(name):
    messages = [QUESTION, *exchange(name, [("ping", {"count": 7})], 0, None), {"role": "assistant", "content": "Done"}]
    played, ran = staged(name)
    data = DataConfig([{"messages": messages, "tools": TOOLS}], chat_template=tokenizer().chat_template)
    (group,) = load_demonstrations("train", data, played.model)
    (taught,) = group.episodes[0].trajectories
    first, end, second, _ = np.flatnonzero(np.diff(taught.trained, prepend=False, append=False))
    played.play(taught.token_ids[first:end].tolist(), "Done")
    assert ran == [("ping", {"count": 7})]
    assert played.contexts == [tokenizer().decode(taught.token_ids[:start]) for start in (first, second)]
