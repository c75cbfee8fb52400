import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from rlcore import UsageError
from rlcore.config import DataConfig, ModelConfig
from rlcore.data.demonstrations import load_demonstrations
from rlcore.model import Model
from rlcore.testing import tiny_model

# Of Qwen3's kind: it has tool calls, and keeps reasoning only after the last user message.
REASONING = """{%- set state = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if m.role == 'assistant' and loop.index0 > state.last %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}
{{- m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}</s>{{ '\n' }}
{%- endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def marked(folder):
    """Each trajectory of the rows as text, with its trained parts in «»."""

    def marked(*rows, max_length=None, tokenizer=None, **settings):
        model = Model.open(ModelConfig(str(folder), max_length=max_length))
        model.tokenizer = tokenizer or model.tokenizer
        texts = []
        for group in load_demonstrations("train", DataConfig(list(rows), **settings), model):
            for t in group.episodes[0].trajectories:
                parts = map(model.tokenizer.decode, np.split(t.token_ids, np.flatnonzero(np.diff(t.trained)) + 1))
                texts.append("".join(f"«{part}»" if index % 2 else part for index, part in enumerate(parts)))
        return texts

    return marked


def turns(*contents, **last):
    messages = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return [*messages[:-1], messages[-1] | last]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            {"messages": turns("Q", "Ä", "R", "B", "unanswered")},
            "<s>user: Q</s>\nassistant: «Ä</s>»\nuser: R</s>\nassistant: «B</s>»\n",
        ),
        (
            {"prompt": turns("Q", "A", "R"), "completion": [{"role": "assistant", "content": "B"}]},
            "<s>user: Q</s>\nassistant: A</s>\nuser: R</s>\nassistant: «B</s>»\n",
        ),
        ({"question": "Q", "answer": 4}, "<s>user: Q</s>\nassistant: «4</s>»\n"),
        ({"prompt": "The sky is", "completion": " blue."}, "<s>The sky is« blue.</s>»"),
    ],
)
def test_only_the_assistants_tokens_and_its_end_token_are_trained_after_one_bos(marked, row, text):
    assert marked(row) == [text]


def test_reasoning_is_trained_though_the_template_drops_it_from_earlier_turns(marked):
    messages = turns("Q", "A", reasoning_content="first") + turns("R", "B", reasoning_content="last")
    assert marked({"messages": messages}, chat_template=REASONING) == [
        "[user]Q</s>\n[assistant]«<think>first</think>A</s>»\n",
        "[user]Q</s>\n[assistant]A</s>\n[user]R</s>\n[assistant]«<think>last</think>B</s>»\n",
    ]


@pytest.mark.parametrize("arguments", [{"x": 1}, json.dumps({"x": 1})])
def test_tool_calls_are_trained_and_tool_output_is_not(marked, arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [*turns("Q", None, tool_calls=[call]), {"role": "tool", "content": "2"}, turns("", "A")[1]]
    assert marked({"messages": messages, "tools": [{"name": "f"}]}, chat_template=REASONING) == [
        '[{"name": "f"}][user]Q</s>\n[assistant]«<think></think><call>{"name": "f", "arguments": {"x": 1}}</s>»\n'
        "[tool]2</s>\n[assistant]«<think></think>A</s>»\n"
    ]


def test_template_that_renders_a_prompt_unlike_a_finished_conversation(marked):
    template = (
        "{% if add_generation_prompt %}Be brief. {% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    )
    assert marked({"messages": turns("Q", "A")}, chat_template=template) == ["user: Q</s>assistant: «A</s>»"]


def test_real_template_and_tokenizer(marked):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (text,) = marked({"messages": turns("Hi", "Hello there", "Bye", "Bye now")}, tokenizer=tokenizer)
    assert text.replace("«", "").replace("»", "") == tokenizer.apply_chat_template(
        turns("Hi", "Hello there", "Bye", "Bye now"), tokenize=False
    )
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == ["Hello there<|im_end|>", "Bye now<|im_end|>"]


@pytest.mark.parametrize(("side", "text"), [("left", "d«ef</s>»"), ("right", "<s>a«bc»")])
def test_truncation(marked, side, text):
    assert marked({"prompt": "a", "completion": "bcdef"}, max_length=4, truncation=side) == [text]


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"messages": turns("Q")}, {}, "row 1: it has no assistant message"),
        ({"prompt": "Q", "label": "A"}, {}, "Set data.answer_key"),
        ({"prompt": "abcd", "completion": "e"}, {"max_length": 4, "truncation": "error"}, "Raise model.max_length"),
        ({"prompt": "abcd", "completion": "e"}, {"max_length": 4, "truncation": "right"}, "no assistant token"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(marked, row, settings, words):
    with pytest.raises(UsageError, match=words):
        marked(row, **settings)


def test_turn_that_ends_with_the_next_ones_opening_token_is_taught_to_stop(marked):
    template = "{% for m in messages %}{{ '</s>' if m.role == 'user' else '>' }}{{ m.content }}{% endfor %}"
    template += "{{ '>' if add_generation_prompt }}"
    assert marked({"messages": turns("Q", "A", "R", "B")}, chat_template=template) == ["</s>Q>«A</s>»R>«B</s>»"]


def test_what_a_template_drops_does_not_pass_silently(marked, caplog):
    marked({"messages": turns("Q", "A", reasoning_content="because")})
    assert "drops part of an assistant turn" in caplog.text
    with pytest.raises(UsageError, match="does not render the tool calls of message 2"):
        marked({"messages": turns("Q", "", tool_calls=[{"function": {"name": "search", "arguments": {}}}])})
    with pytest.raises(UsageError, match="know the role 'human'"):
        marked({"messages": [{"role": "human", "content": "Q"}, turns("", "A")[1]]})


def test_turn_of_weight_zero_is_only_context(marked):
    (text,) = marked({"messages": turns("Q", "A", weight=0) + turns("R", "B")})
    assert text.count("«") == 1
