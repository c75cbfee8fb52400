"""Under every template, a row is rendered rightly or refused. transformers' own rendering is the oracle.

Every text in these conversations holds one word that begins with "zed" and is found nowhere else.
"""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest
from chats import TEMPLATES, model, served, text, trained_turns

from rlcore import UsageError
from rlcore.config import DataConfig
from rlcore.data.chat import Chat
from rlcore.data.prompts import load_prompts


def words(value):
    return re.findall(r"zed[A-Z][A-Za-z0-9]*", value if isinstance(value, str) else json.dumps(value))


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, content="", **fields):
    functions = [{"name": "look_up", "arguments": {"city": each}} for each in arguments]
    calls = [{"id": f"Ab3dEf9h{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    return message("assistant", content, tool_calls=calls, **fields)


def result(content, index=0):
    return message("tool", content, name="look_up", tool_call_id=f"Ab3dEf9h{index}")


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Any."}}, "required": ["city"]}
FUNCTION = {"name": "look_up", "description": "Finds zedSchema.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
RULE = message("system", "Obey zedRule.")
ASK, AGAIN = message("user", "Why zedAsk?"), message("user", "And zedAgain?")
SAY, END = message("assistant", "It is zedSay."), message("assistant", "So zedEnd.")
THINKING = [ASK, SAY | {"reasoning_content": "Hm zedWhy."}, AGAIN, END | {"reasoning_content": "Hm zedHow."}]
CALLING = [RULE, ASK, calling("zedCity"), result("Got zedResult."), END]

# Each has the conversation in OpenAI's form, and the row that spells it, if that is another.
PLAIN = {
    "one turn": ([ASK, SAY], None),
    "several turns": ([ASK, SAY, AGAIN, END], None),
    "system prompt": ([RULE, ASK, SAY, AGAIN, END], None),
    "developer": ([RULE, ASK, SAY], {"messages": [RULE | {"role": "developer"}, ASK, SAY]}),
    "text parts": (
        [RULE, ASK, SAY],
        {
            "messages": [
                each | {"content": parts(each["content"][:3], each["content"][3:])} for each in (RULE, ASK, SAY)
            ]
        },
    ),
    "two questions in a row": ([ASK, AGAIN, END], None),
    "later system prompt": ([ASK, SAY, RULE, AGAIN, END], None),
}
OTHERS = {
    "reasoning as a field": (THINKING, None),
    "reasoning inline": (
        THINKING,
        {
            "messages": [
                ASK,
                message("assistant", "<think>\nHm zedWhy.\n</think>\n\nIt is zedSay."),
                AGAIN,
                message("assistant", "<think>\nHm zedHow.\n</think>\n\nSo zedEnd."),
            ]
        },
    ),
    "quoted tag": ([ASK, message("assistant", "Write zedSay, then `</think>` and zedMore."), AGAIN, END], None),
    "tools alone": ([ASK, SAY], {"messages": [ASK, SAY], "tools": TOOLS}),
    "call": (CALLING, {"messages": CALLING, "tools": json.dumps(TOOLS)}),
    "function_call": (
        CALLING,
        {
            "messages": [
                RULE,
                ASK,
                message("assistant", None, function_call={"name": "look_up", "arguments": '{"city": "zedCity"}'}),
                message("function", "Got zedResult.", name="look_up"),
                END,
            ],
            "functions": [FUNCTION],
        },
    ),
}
for name, turn in {
    "call with text": [calling("zedCity", content="Wait zedText."), result("Got zedResult.")],
    "call with reasoning": [calling("zedCity", reasoning_content="Hm zedWhy."), result("Got zedResult.")],
    "two calls": [calling("zedCity", "zedTown"), result("Got zedResult."), result("Got zedOther.", 1)],
}.items():
    OTHERS[name] = ([ASK, *turn, END], {"messages": [ASK, *turn, END], "tools": TOOLS})


def check_row(messages, row, turns, **options):
    """Each trained turn has all of its message, after all that came before, and nothing else is trained."""
    tools = TOOLS if row.get("tools") or row.get("functions") else None
    trained = [index for index, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
    by_words = {frozenset(words(text(ids))): (prompt, ids) for prompt, ids in turns}
    assert len(turns) == len(trained)
    is_plain = not tools and not any("reasoning_content" in each or "</think>" in each["content"] for each in messages)
    oracles = [served(messages[:index], tools, **options) for index in trained]
    renders_all = all(
        Counter(words(oracle)) == Counter(words(messages[:index]))
        for index, oracle in zip(trained, oracles, strict=True)
    )
    reader = Chat(model().tokenizer, DataConfig(chat_template_kwargs=options)).reader
    for index, oracle in zip(trained, oracles, strict=True):
        own = messages[index]
        prompt, ids = by_words[frozenset(words(own))]
        assert Counter(words(text(ids))) == Counter(words(own))
        earlier = Counter(words([messages[:index], tools]))
        droppable = Counter(words([each.get("reasoning_content") for each in messages[:index]]))
        assert earlier - droppable <= Counter(words(text(prompt))) <= earlier
        if is_plain and renders_all:
            assert prompt == model().tokenizer.encode(oracle, add_special_tokens=False)
        assert ids[-1] in model().tokenizer.added_tokens_decoder
        if not own.get("tool_calls"):  # a model that has learnt the turn is read as the row meant it
            reply = reader.read(text(ids[:-1]), np.array(prompt)).reply
            assert words(reply.reasoning) == words(own.get("reasoning_content"))
            assert words(reply.answer) == words(own["content"])


def outcome(template, messages, row, **options):
    row = row or {"messages": messages}
    try:
        (turns,) = trained_turns([row], template, chat_template_kwargs=options)
    except UsageError as error:
        return str(error)
    check_row(messages, row, turns, **options)
    return None


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_conversation_is_right_or_refused_and_no_plain_one_is_refused(template):
    assert {name: error for name, case in PLAIN.items() if (error := outcome(template, *case))} == {}
    for case in OTHERS.values():
        if error := outcome(template, *case):
            assert "row 1: " in error and "chat template" in error


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen2_5", "smollm2", "gemma3", "phi4", "olmo3_think", "glm4moe", "qwen3_5_think"]
)
def test_common_templates_refuse_no_conversation(template):
    assert {name: error for name, case in OTHERS.items() if (error := outcome(template, *case))} == {}


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gptoss", "gemma4_v5", "mistral_large_4", "glm4moe"])
def test_turns_with_calls_follow_transformers_prompts(template):
    (turns,) = trained_turns([{"messages": CALLING, "tools": TOOLS}], template)
    assert sorted(text(prompt) for prompt, _ in turns) == sorted(served(CALLING[:end], TOOLS) for end in (2, 4))


@pytest.mark.parametrize("template", ["gemma4_v10", "qwen3_5_nothink"])
def test_prompts_empty_thought_is_in_the_context_and_reasoning_needs_thinking_turned_on(template):
    [[(prompt, ids)]] = trained_turns([{"messages": [ASK, SAY]}], template)
    assert text(prompt) == served([ASK]) and re.search(r"(<channel\|>|</think>\s*)$", text(prompt))
    assert text(ids[:-1]) == SAY["content"]
    assert "enable_thinking=true" in outcome(template, THINKING, None)
    assert outcome(template, THINKING, None, enable_thinking=True) is None


def test_system_prompt_that_moves_to_the_last_question_is_in_every_turns_context():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    (turns,) = trained_turns([{"messages": [RULE, ASK, SAY, AGAIN, END]}], template)
    assert [(text(prompt), text(ids)) for prompt, ids in turns] == [
        ("[INST]Obey zedRule.\n\nWhy zedAsk?[/INST]", "It is zedSay.<|im_end|>"),
        (
            "[INST]Why zedAsk?[/INST]It is zedSay.<|im_end|>[INST]Obey zedRule.\n\nAnd zedAgain?[/INST]",
            "So zedEnd.<|im_end|>",
        ),
    ]


@pytest.mark.parametrize("template", TEMPLATES)
def test_sampled_prompt_holds_everything_once(template):
    histories = [messages[:-1] for messages, _ in PLAIN.values()]
    rows = [{"prompt": each} for each in histories] + [{"prompt": [ASK], "tools": TOOLS}]
    for row, prompt in zip(rows, load_prompts("train", DataConfig(rows, chat_template=TEMPLATES[template]), model())):  # noqa: B905
        assert Counter(words(text(prompt.token_ids))) == Counter(words(row))


def generated_row(draw):
    numbers = iter(range(1000))

    def sentence():
        filler = ["é中", "a  b", "1.", "{x}", '"q"', "\n", "\n\n", "<b>", "\\", "`", "🙂", "user:", "'"]
        inner = draw.choices(filler, k=draw.randrange(3))
        return f"{draw.choice(['', '', ' ', chr(10), '('])}zedW{next(numbers)} {' '.join(inner)}"

    def reply(**fields):
        if thinks and draw.random() < 0.7:
            fields["reasoning_content"] = sentence().replace("`", "")
        return fields | ({"weight": 0} if draw.random() < 0.2 else {})

    has_tools = draw.random() < 0.4
    thinks = draw.random() < 0.4
    messages = [message("system", sentence())] if draw.random() < 0.5 else []
    for _ in range(draw.randrange(1, 4)):
        messages.append(message("user", sentence()))
        if has_tools and draw.random() < 0.6:
            messages += [calling(sentence(), **reply()), result(sentence())]
        messages.append(message("assistant", sentence(), **reply()))
    messages[-1].pop("weight", None)

    def spelled(each):
        each = dict(each)
        if "reasoning_content" in each and draw.random() < 0.5:
            each["content"] = f"<think>{each.pop('reasoning_content')}</think>{each['content']}"
        if each["content"] and draw.random() < 0.3:
            each["content"] = parts(each["content"])
        return each

    return messages, {"messages": list(map(spelled, messages)), "tools": TOOLS if has_tools else None}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen2_5", "gemma3", "smollm2", "gptoss", "glm5"])
def test_generated_conversations_lose_no_text_and_train_no_other(template):
    cases = [generated_row(random.Random(seed)) for seed in range(60)]
    for (messages, row), turns in zip(cases, trained_turns([row for _, row in cases], template), strict=True):
        check_row(messages, row, turns)
