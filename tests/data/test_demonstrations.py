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

PLAIN = {"prompt_format": "plain"}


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
        ({"text": "The sky is blue."}, "<s>«The sky is blue.</s>»"),
        ({"instruction": "Q", "input": "R", "output": "A"}, "<s>user: Q\n\nR</s>\nassistant: «A</s>»\n"),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, "<s>user: Q</s>\nassistant: «A</s>»\n"),
        (
            {"instruction": "R", "output": "B", "history": [["Q", "A"]], "system": "S"},
            "<s>system: S</s>\nuser: Q</s>\nassistant: A</s>\nuser: R</s>\nassistant: «B</s>»\n",
        ),
        (
            {"conversations": [{"from": role, "value": role[0]} for role in ("system", "human", "gpt")]},
            "<s>system: s</s>\nuser: h</s>\nassistant: «g</s>»\n",
        ),
        (
            {"question": "Q", "reasoning": "Hm.", "answer": "A"},
            "<s>user: Q</s>\nassistant: «<think>\nHm.\n</think>\n\nA</s>»\n",
        ),
        (
            {"question": "Q of C", "context": "C", "answer": "A", "label": True},
            "<s>user: Q of C</s>\nassistant: «A</s>»\n",
        ),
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
    assert marked({"messages": turns("Q", "A")}, chat_template=template) == ["Be brief. user: Q</s>«assistant: A</s>»"]


def test_real_template_and_tokenizer(marked):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (text,) = marked({"messages": turns("Hi", "Hello there", "Bye", "Bye now")}, tokenizer=tokenizer)
    assert text.replace("«", "").replace("»", "") == tokenizer.apply_chat_template(
        turns("Hi", "Hello there", "Bye", "Bye now"), tokenize=False
    )
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == ["Hello there<|im_end|>", "Bye now<|im_end|>"]


@pytest.mark.parametrize(("side", "text"), [("left", "d«ef</s>»"), ("right", "<s>a«bc»")])
def test_truncation(marked, side, text):
    assert marked({"prompt": "a", "completion": "bcdef"}, max_length=4, truncation=side, **PLAIN) == [text]


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"messages": turns("Q")}, {}, "row 1: it has no assistant message"),
        ({"prompt": "Q", "label": "A"}, {}, "Set data.answer_key"),
        (
            {"prompt": "abcd", "completion": "e"},
            {"max_length": 4, "truncation": "error"} | PLAIN,
            "Raise model.max_length",
        ),
        ({"prompt": "abcd", "completion": "e"}, {"max_length": 4, "truncation": "right"} | PLAIN, "no assistant token"),
        ({"prompt": "The sky is", "completion": " blue."}, {}, "data.prompt_format=plain"),
        ({"body": "Q"}, {"prompt_key": "body", "answer_key": "body"}, "would learn to repeat it"),
        ({"text": "Fine film", "label": "good"}, {}, "data.answer_key=label"),
        ({"question": "Q", "answer": "A", "label": False}, {}, r"row 1: its label is False.*ignore_columns=\[label"),
        ({"question": "Q", "context": "C", "answer": "A"}, {}, r"data.prompt_template.*ignore_columns=\[context"),
        ({"question": "Q", "choices": ["X", "Y"], "answer": "A"}, {}, "would not see the column choices"),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, *turns("Q", "A")]}, {}, "another in system"),
        ({"messages": turns("Q", [{"type": "input_audio"}])}, {}, "a part that is not text"),
        ({"messages": turns("Q", "A", weight=0.5)}, {}, "only 0 and 1"),
    ],
)
def test_rows_that_cannot_be_trained_on_are_refused(marked, row, settings, words):
    with pytest.raises(UsageError, match=words):
        marked(row, **settings)


def test_turn_that_ends_with_the_next_ones_opening_token_is_taught_to_stop(marked):
    template = "{% for m in messages %}{{ '</s>' if m.role == 'user' else '>' }}{{ m.content }}{% endfor %}"
    template += "{{ '>' if add_generation_prompt }}"
    assert marked({"messages": turns("Q", "A", "R", "B")}, chat_template=template) == ["</s>Q>«A</s>»R>«B</s>»"]


def test_template_without_an_end_token_still_teaches_the_model_to_stop(marked):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert marked({"messages": turns("Q", "A")}, chat_template=template) == ["user: Q.assistant: «A.</s>»"]


def test_end_token_that_an_answer_quotes_is_text(folder):
    model = Model.open(ModelConfig(str(folder)))
    (group,) = load_demonstrations("train", DataConfig([{"messages": turns("Q", "Use </s> in HTML")}]), model)
    (trajectory,) = group.episodes[0].trajectories
    trained = trajectory.token_ids[trajectory.trained].tolist()
    assert model.tokenizer.decode(trained) == "Use </s> in HTML</s>" and trained.count(1) == 1


def test_named_columns_are_used_or_ignored(marked):
    row = {"question": "Q", "context": "C", "answer": "A", "label": False}
    assert marked(row, ignore_columns=["context", "label"]) == ["<s>user: Q</s>\nassistant: «A</s>»\n"]
    found = marked(row, prompt_template="{context} {prompt}", ignore_columns=["label"])
    assert found == ["<s>user: C Q</s>\nassistant: «A</s>»\n"]


def test_huge_row_is_never_tokenised_whole(folder, monkeypatch):
    model = Model.open(ModelConfig(str(folder), max_length=8))
    tokenise, sizes = type(model.tokenizer).__call__, []

    def measured(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return tokenise(self, texts, **options)

    monkeypatch.setattr(type(model.tokenizer), "__call__", measured)
    rows = [{"question": "Q", "answer": "word " * 4_000_000 + "end"}]
    with pytest.raises(UsageError, match=r"1 of 1 rows .* exceed 8 tokens"):
        load_demonstrations("train", DataConfig(rows, truncation="error"), model)
    (group,) = load_demonstrations("train", DataConfig(rows, truncation="left"), model)
    assert model.tokenizer.decode(group.episodes[0].trajectories[0].token_ids) == "rd end</s>\n"
    assert max(sizes) < 1_000_000


def test_turn_of_weight_zero_is_only_context(marked):
    (text,) = marked({"messages": turns("Q", "A", weight=0) + turns("R", "B")})
    assert text.count("«") == 1
