"""Keeps access tokens and keys out of all that a run writes and prints."""

import os
import re
from typing import Any

HIDDEN = "<secret-not-stored>"

_SURE = re.compile(
    r"(?i)(^|[_-])((api|access|secret)[_-]?(key|token)|(auth|hf|hub|bearer)[_-]token|secret|password|authorization)s?$"
)
_LIKELY = re.compile(r"(?i)(^|[_-])(token|key|credential)s?$")  # as eos_token and prompt_key are too
_RANDOM = re.compile(r"(?=.*(?=[A-Za-z]*\d)[A-Za-z0-9]{12})(?=.*[A-Za-z])[\w.+/=~-]{16,}")
_SPELLED = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]*[A-Za-z0-9]{16}[\w-]*")
_QUERY = re.compile(r"(?i)([?&](?:[\w-]*(?:token|secret|signature|password)|api[_-]?key|key|sig)=)[^&\s\"'\\]{8,}")
_given: set[str] = set()  # among the settings that this process has seen


def scrubbed(text: str) -> str:
    """Without the known secrets, and without what is spelled like one."""
    return _QUERY.sub(rf"\1{HIDDEN}", _SPELLED.sub(HIDDEN, without_known(text)))


def without_known(text: str) -> str:
    """For the text of users and models, which may only look like a key."""
    for secret in sorted({*_given, *_variables()}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def hidden(name: str, value: Any, may_refer: bool = False) -> Any:
    """A setting as it may be stored. With `may_refer`, a variable's secret stands as a reference to that variable."""
    if isinstance(value, dict):
        return {key: hidden(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden(name, item, may_refer) for item in value]
    if type(value) not in (str, int) or (text := str(value)).startswith("${") or not text:
        return value
    if may_refer and text in (variables := _variables()):
        return f"${{oc.env:{variables[text]}}}"
    if _is_secret(name, text):
        _given.update([text] if len(text) >= 8 else [])
        return HIDDEN
    return scrubbed(value) if isinstance(value, str) else value


def is_redacted(value: Any) -> bool:
    """As in a config.yaml that is run again."""
    if isinstance(value, dict):
        return any(map(is_redacted, value.values()))
    if isinstance(value, list):  # rows of data among them, which may be many
        return any(is_redacted(item) for item in value if not isinstance(item, dict) or "name" in item)
    return isinstance(value, str) and HIDDEN in value


def _is_secret(name: str, value: str) -> bool:
    return bool(_SURE.search(name) or (_LIKELY.search(name) and _RANDOM.fullmatch(value)))


def _variables() -> dict[str, str]:
    """Names by their values. Short values and paths would hide too much."""
    found = {value: name for name, value in os.environ.items() if len(value) >= 8 and _is_secret(name, value)}
    return {value: name for value, name in found.items() if not value.startswith(("/", "~"))}
