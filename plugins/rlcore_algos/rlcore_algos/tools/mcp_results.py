"""Turns the result of an MCP call into the text and images that the model sees."""

import base64
import json
from typing import Any

from rlcore import ToolResult


def read_result(result: Any) -> ToolResult:
    """Collect the result's text, images and structured content. Other files are described in brackets."""
    texts: list[str] = []
    images: list[bytes] = []
    for block in result.content:
        part = block.resource if block.type == "resource" else block
        kind = (getattr(part, "mime_type", None) or "").partition(";")[0].strip().lower()
        encoded = getattr(part, "data", None) or getattr(part, "blob", None)
        if hasattr(part, "text"):
            texts.append(part.text)
        elif encoded and (kind.startswith("text/") or kind.endswith(("json", "xml", "yaml"))):
            texts.append(base64.b64decode(encoded).decode(errors="replace"))
        elif encoded and (block.type == "image" or kind.startswith("image/")):
            images.append(base64.b64decode(encoded))
        else:  # a link, audio or another binary file
            facts = [getattr(part, name, None) for name in ("uri", "name", "mime_type", "description")]
            texts.append(f"[{', '.join(str(fact) for fact in facts if fact)}]")
    data = result.structured_content
    if data is not None and not _repeats(data, texts):
        texts.append(json.dumps(data, ensure_ascii=False))
    return ToolResult("\n".join(texts), images)


def _repeats(data: Any, texts: list[str]) -> bool:
    """Tell whether the text already holds the structured content, as the protocol recommends.

    The Python SDK wraps a value that is not an object as {"result": value}, and writes a block for each item of a list.
    """
    values = [data, data["result"]] if isinstance(data, dict) and set(data) == {"result"} else [data]
    parsed = list(map(_parsed, texts))
    return bool(texts) and any(value in texts or value in parsed or value in (texts, parsed) for value in values)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
