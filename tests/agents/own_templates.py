"""Small chat templates in the formats of the families that TRL ships none for."""

# A call shows only its id, which holds the name. Reasoning is kept, and comes only from its own field.
KIMI = """
{%- if tools %}<|im_start|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.name or m.role }}<|im_middle|>
  {%- if m.role == "assistant" %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {%- if m.role == "tool" %}{{ "## Return of " + m.tool_call_id + "\n" }}{% endif %}
  {{- m.content }}
  {%- if m.tool_calls %}<|tool_calls_section_begin|>
    {%- for c in m.tool_calls -%}
      <|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>
    {%- endfor %}<|tool_calls_section_end|>
  {%- endif %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant<|im_middle|>{% endif %}"""

# Ids must have nine characters, and a result may follow only a message with `tool_calls`.
_MISTRAL = """
{%- macro checked(id) %}{{ id if id | length == 9 and id.isalnum() else raise_exception("Bad id.") }}{% endmacro %}
{%- for m in messages %}
  {%- if m.role == "user" %}{{ tools | tojson if loop.first }}[INST]{{ m.content }}[/INST]
  {%- elif m.role == "tool" %}
    {%- if loop.previtem.role != "tool" and not loop.previtem.tool_calls %}{{ raise_exception("No call.") }}{% endif -%}
    [TOOL_RESULTS]{"content": {{ m.content }}, "call_id": "{{ checked(m.tool_call_id) }}"}[/TOOL_RESULTS]
  {%- elif m.tool_calls %}CALLS{{ eos_token }}
  {%- else %}{{ m.content + eos_token }}
  {%- endif %}
{%- endfor %}"""
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS",
    """[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=checked(c.id)) | tojson }}
    {{- ", " if not loop.last }}{% endfor %}]""",
)
MISTRAL_IDS = _MISTRAL.replace(
    "CALLS",
    """{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ checked(c.id) }}[ARGS]
    {{- c.function.arguments | tojson }}{% endfor %}""",
)

LLAMA_4 = """
{%- for m in messages %}<|header_start|>{{ "ipython" if m.role == "tool" else m.role }}<|header_end|>{{ "\n\n" }}
  {{- tools | tojson if loop.first }}
  {%- if m.tool_calls %}<|python_start|>{{ m.content }}<|python_end|>
    {%- for c in m.tool_calls %}{{ {"name": c.function.name, "parameters": c.function.arguments} | tojson }}{% endfor %}
  {%- else %}{{ m.content | tojson if m.role == "tool" else m.content }}
  {%- endif %}<|eot|>
{%- endfor %}
{%- if add_generation_prompt %}<|header_start|>assistant<|header_end|>{{ "\n\n" }}{% endif %}"""

# As Hermes' `tool_use` template does, it fails without tools.
HERMES_TOOL_USE = """<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>
{% for m in messages %}
  {%- if m.role != "tool" or loop.previtem.role != "tool" %}{{ "<|im_start|>" + m.role }}{% endif %}
  {%- if m.role == "tool" %}{{ "\n<tool_response>\n" + m.content + "\n</tool_response>" }}
  {%- elif m.tool_calls %}
    {%- for c in m.tool_calls %}{{ "\n<tool_call>\n" + c.function | tojson + "\n</tool_call>" }}{% endfor %}
  {%- else %}{{ "\n" + m.content }}
  {%- endif %}
  {%- if m.role != "tool" or loop.last or loop.nextitem.role != "tool" %}{{ "<|im_end|>\n" }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}"""

# A format that rlcore has no parser for, and the response template that transformers reads it with.
UNKNOWN = """
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ tools | tojson if loop.first }}{{ m.content }}
  {%- for c in m.tool_calls or () %}<use {{ c.function.name }}>{{ c.function.arguments | tojson }}</use>{% endfor -%}
  <|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
UNKNOWN_RESPONSES = {
    "start_anchor": "<|im_start|>assistant:",
    "fields": {
        "content": {},
        "tool_calls": {
            "open_pattern": "<use (?P<name>[^>]+)>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
