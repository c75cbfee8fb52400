"""Keeps passwords, access tokens and keys out of everything that a run writes, prints and raises."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from rlcore.errors import RunError
from rlcore.runtime.secret_patterns import Span, is_secret, names_secret, secret_spans, url_passwords

HIDDEN = "<secret-not-stored>"

_PROSE = re.compile(r"(?i)(prompt|template|instruction|rubric|description|pattern|stop)s?$")
_CREDENTIAL_TABLE = re.compile(r"(?i)(headers?|storage_options)$")
_given: set[str] = set()  # the secrets among the settings that this process has seen


def scrubbed(text: str) -> str:
    """Hide the known secrets in a message, and also anything that is written like a secret."""
    return _without_secrets(text, is_prose=False)


def without_known(text: str) -> str:
    """Hide only the known secrets. Use this for users' and models' text, where something may only look like a key."""
    return _replaced(text, _known_spans(text))


def hidden(name: str, value: Any, may_refer: bool = False) -> Any:
    """Return a setting with its secrets hidden, and remember them so that they are hidden in other text too.

    With `may_refer`, a secret from an environment variable is stored as a reference to that variable.
    """
    return _hidden(name, value, may_refer, among_credentials=False)


def is_redacted(value: Any) -> bool:
    """Tell whether a secret was removed from a setting, as in a stored config.yaml that is run again."""
    if isinstance(value, dict):
        return any(map(is_redacted, [*value, *value.values()]))
    if isinstance(value, list):  # other mappings in a list are rows of data, which may be many
        return any(is_redacted(item) for item in value if not isinstance(item, dict) or item.keys() & {"name", "path"})
    return isinstance(value, str) and HIDDEN in value


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    """Hide the secrets in any exception that leaves this block, and in its causes."""
    try:
        yield
    except Exception as error:
        if (clean := _scrubbed_error(error, {})) is error:
            raise
        try:
            raise clean
        finally:
            clean.__context__ = error.__context__  # `raise` has put the original here


def _hidden(name: str, value: Any, may_refer: bool, among_credentials: bool) -> Any:
    if isinstance(value, Mapping):
        return _hidden_mapping(name, value, among_credentials)
    if isinstance(value, list | tuple):
        return _hidden_list(name, list(value), may_refer, among_credentials)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    text = str(value)
    is_prose = bool(_PROSE.search(name))
    if name.endswith("_env") and is_secret(name.removesuffix("_env"), os.environ.get(text, "")):
        _given.update(_parts(os.environ[text]))  # as in api_key_env=MY_JUDGE
    if is_secret(name, text, among_credentials):
        _given.update(_parts(text))
        stored = HIDDEN
    else:
        _given.update(_secrets_within(text, is_prose))
        stored = _without_secrets(text, is_prose) if isinstance(value, str) else text
    if stored == text:
        return value
    if may_refer:
        for variable, content in sorted(os.environ.items()):
            if content == text and _in_variable(variable, content):
                return f"${{oc.env:{variable}}}"
    return stored


def _hidden_mapping(name: str, mapping: Mapping[Any, Any], among_credentials: bool) -> dict[Any, Any]:
    is_all_secret = names_secret(name) and mapping.get("type") != "string"  # not the JSON schema of a password
    among_credentials = among_credentials or bool(_CREDENTIAL_TABLE.search(name))
    stored = {}
    for key, item in mapping.items():
        own_name = name if is_all_secret else str(key)
        if key == "value" and not is_all_secret:  # as in {name: API_KEY, value: ...}
            own_name = str(mapping.get("name", key))
        stored_key = _replaced(key, secret_spans(key, is_prose=True)) if isinstance(key, str) else key
        stored[stored_key] = _hidden(own_name, item, False, among_credentials)
    return stored


def _hidden_list(name: str, items: list[Any], may_refer: bool, among_credentials: bool) -> list[Any]:
    if _CREDENTIAL_TABLE.search(name):
        is_pair = among_credentials and len(items) == 2 and re.fullmatch(r"[\w-]+", str(items[0]))
        if is_pair:  # a header's name and value
            return [items[0], _hidden(str(items[0]), items[1], may_refer, among_credentials)]
        among_credentials = True
    stored = []
    for previous, item in zip([None, *items], items, strict=False):
        own_name = name
        if isinstance(previous, str) and re.fullmatch(r"--?[\w-]+", previous) and not str(item).startswith("--"):
            # In a command, the flag names the word after it.
            is_login = previous in ("-u", "--user") and ":" in str(item)
            own_name = "password" if is_login or previous == "--token" or names_secret(name) else previous
        stored.append(_hidden(own_name, item, may_refer, among_credentials))
    return stored


def _without_secrets(text: str, is_prose: bool) -> str:
    """Hide both kinds of secret in one pass, since hiding one first could cut the other in two."""
    return _replaced(text, [*secret_spans(text, is_prose), *_known_spans(text)])


def _known_spans(text: str) -> Iterator[Span]:
    known = {*_given, *(secret for variable in os.environ.items() for secret in _in_variable(*variable))}
    for spelling in _spellings(frozenset(known)):
        if spelling not in text:
            continue
        pattern = re.escape(spelling)
        if len(spelling) < 8 or spelling.isdigit():  # It may be only a part of a word or of a number.
            pattern = rf"(?<![^\W_])(?<!\d\.){pattern}(?![^\W_]|\.\d)"
        yield from (match.span() for match in re.finditer(pattern, text))


def _replaced(text: str, spans: Iterable[Span]) -> str:
    pieces = []
    done = 0
    for start, stop in sorted(spans):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, stop)
    return "".join(pieces) + text[done:]


def _secrets_within(text: str, is_prose: bool) -> set[str]:
    spans = (text[start:stop] for start, stop in secret_spans(text, is_prose))
    return {*url_passwords(text), *(part for span in spans for part in _parts(span))}


def _parts(secret: str) -> set[str]:
    """Return a secret and the pieces that a program may take out of it, such as a header's token."""
    credentials = re.findall(r"(?i)^(?:bearer|basic|token) +(\S+)$", secret)
    passwords = re.findall(r"^[^\s:]+:(\S+)$", secret)
    cookies = re.findall(r"(?:^|; ?)[\w.-]+=([^;\s]{8,})", secret)
    return {secret, secret.strip(), *credentials, *passwords, *cookies}


@functools.cache
def _in_variable(name: str, value: str) -> frozenset[str]:
    if name == "PWD":  # This is the shell's working directory.
        return frozenset()
    return frozenset(_parts(value) if is_secret(name, value) else _secrets_within(value, is_prose=False))


@functools.lru_cache(maxsize=1)
def _spellings(secrets: frozenset[str]) -> list[str]:
    """Return each secret as it is and as JSON, a repr or a URL would write it."""
    found = set()
    for secret in filter(_is_distinctive, secrets):
        for plain in filter(_is_distinctive, (secret, unquote(secret))):
            encoded = plain.encode(errors="replace")
            written = {plain, repr(plain)[1:-1], quote(encoded), quote(encoded, safe=""), quote_plus(encoded)}
            found |= written
            found |= {json.dumps(each, ensure_ascii=escape)[1:-1] for each in written for escape in (True, False)}
    return list(found)


def _is_distinctive(secret: str) -> bool:
    """Rule out short words and numbers, since hiding them wherever they occur would damage ordinary text."""
    if HIDDEN in secret or secret in HIDDEN:
        return False
    return len(secret) >= 8 or (len(secret) >= 5 and not secret.isalpha() and any(map(str.isalpha, secret)))


def _scrubbed_error(error: BaseException, done: dict[int, BaseException]) -> BaseException:
    """Scrub the exception in place. Return a RunError instead if its class builds the message some other way."""
    if id(error) in done:
        return done[id(error)]
    if scrubbed(str(error)) != str(error):
        error.args = tuple(map(_scrubbed_argument, error.args))
        for field in ("strerror", "filename", "filename2"):
            if isinstance(error, OSError) and getattr(error, field):
                setattr(error, field, _scrubbed_argument(getattr(error, field)))
    clean = error
    if (message := scrubbed(str(error))) != str(error):
        clean = RunError(f"{type(error).__name__}: {message}").with_traceback(error.__traceback__)
    done[id(error)] = clean
    if hasattr(error, "__notes__"):
        clean.__notes__ = list(map(scrubbed, error.__notes__))
    suppresses_context = error.__suppress_context__
    clean.__cause__ = error.__cause__ and _scrubbed_error(error.__cause__, done)
    clean.__context__ = error.__context__ and _scrubbed_error(error.__context__, done)
    clean.__suppress_context__ = suppresses_context
    if isinstance(clean, ExceptionGroup):
        members = [_scrubbed_error(member, done) for member in clean.exceptions]
        if members != list(clean.exceptions):
            return BaseExceptionGroup(clean.message, members).with_traceback(error.__traceback__)
    return clean


def _scrubbed_argument(argument: object) -> object:
    text = scrubbed(str(argument))
    return argument if text == str(argument) else text
