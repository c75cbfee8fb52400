"""Keeps access tokens and keys out of all that a run writes and prints."""

import os
import re
from typing import Any

HIDDEN = "<secret-not-stored>"

_SETTING = re.compile(
    r"(?i)(api[_-]?key|access_key|secret|secret_key|password|authorization|(^|hf_|hub_|access_|auth_|api_|bearer_)token)$"
)
_VARIABLE = re.compile(r"(?i)(^|_)(token|secret|password|passwd|key|apikey)$")
_SPELLED = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}")
_QUERY = re.compile(r"(?i)([?&][\w-]*(?:token|key|secret|signature|sig|password)=)[^&\s\"'\\]+")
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
    if not isinstance(value, str) or not value:
        return value
    if may_refer and value in (variables := _variables()):
        return f"${{oc.env:{variables[value]}}}"
    if _SETTING.search(name):
        _given.update([value] if len(value) >= 8 else [])
        return HIDDEN
    return scrubbed(value)


def is_redacted(value: Any) -> bool:
    """As in a config.yaml that is run again."""
    if isinstance(value, dict):
        return any(map(is_redacted, value.values()))
    if isinstance(value, list):  # rows of data among them, which may be many
        return any(is_redacted(item) for item in value if not isinstance(item, dict) or "name" in item)
    return isinstance(value, str) and HIDDEN in value


def _variables() -> dict[str, str]:
    """Names by their values. Short values and paths would hide too much."""
    found = {value: name for name, value in os.environ.items() if _VARIABLE.search(name)}
    return {value: name for value, name in found.items() if len(value) >= 12 and not value.startswith(("/", "~"))}
