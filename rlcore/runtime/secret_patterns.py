"""Recognises a secret by the name that it is stored under, or by how it is written in text."""

import os
import re
from collections.abc import Iterator

Span = tuple[int, int]

# These match a name in snake case.
_ALWAYS_SECRET = re.compile(
    r"(password|passwd|passphrase|pass_phrase|passcode|secret|apikey|authorization|credential)s?$"
    r"|(^|_)(pwd|pw|auth|cookie|creds|bearer|jwt)s?$"
    r"|^((db|smtp|proxy|user|login|redis|ssh|ftp)_)?pass$"
    r"|(^|_)(api|access|secret|private|account|subscription|license|signing|encryption|master|auth)_?keys?$"
    r"|(^|_)(api|access|secret|private|auth|hf|hub|bearer|session|refresh|sas|oauth|security)_?token$"
)
_TOKEN_OR_KEY = re.compile(r"(^|_)(token|key|pat|signature|session)s?$")
_MODEL_TOKEN = re.compile(r"(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|think)_tokens?$")
_NO_CREDENTIAL = {"", "none", "null", "true", "false", "enabled", "disabled", "empty", "anon", "basic", "bearer"}
_RANDOM = re.compile(r"(?=.*(?=[A-Za-z]*\d)[A-Za-z0-9]{12})(?=.*[A-Za-z])[\w.+/=~:-]{16,}")
_OPAQUE = re.compile(r"(?=.*[A-Za-z])(?=.*\d|.{16})[\w.+/=~:@!#$%&*-]{8,}")

_ISSUED_KEY = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]*[A-Za-z0-9]{16}[\w-]*|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|xox[abpr]-[\w-]{20,}|(AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|wandb_v1_\w{30,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(-----END [A-Z ]*PRIVATE KEY-----|$)"
)
# A password may hold @ and /, so this takes all up to the last @. It stops where a second URL begins.
_LOGIN = re.compile(r"(?<=://)(?!git@)(?P<user>[^\s/:\[]*):(?P<password>(?:(?!\w://)\S)*)@(?=[\w\[/])")
_PORT = re.compile(r"\d{1,5}[/?#\"',;)\]]")
_SERVER = re.compile(r"[\w.-]+:\d+|[\w-]+(\.[\w-]+)+/")
_TOKEN_AS_USER = re.compile(r"https?://([^\s/:@]+)@")
_QUERY = re.compile(r"[?&]([\w.-]+)=([^&\s\"'\\]+)")

_NAME = r"(?P<name>[A-Za-z][\w-]{0,63})"
_QUOTED = r"(?P<quote>\\?[\"'])(?P<quoted>.*?)(?<!\\)(?P=quote)"
# Each is a lookahead, so that an ordinary pair does not swallow a secret one inside its value.
_NAMED_VALUES = [
    # password=x, as in a connection string or a call
    re.compile(rf"(?<![\w?&/-])(?=-*{_NAME}=(?:{_QUOTED}|(?P<bare>\{{[^}}]*\}}(?=;)|[^\s;\"'=][^\s;\"']{{0,4095}})))"),
    # "password": "x", as in JSON or a repr
    re.compile(rf"(?<=[\"'])(?={_NAME}\\?[\"']: ?{_QUOTED})(?P<bare>(?!))?"),
    # --password x, as in a command or the list of its words
    re.compile(rf"(?<![\w-])(?=--{_NAME}(?:[\"']?, ?| +)(?:{_QUOTED}|(?P<bare>[^\s\"',-][^\s\"',\]]*)))"),
]
_HEADER = re.compile(
    r"(?i)\b(?:(?:authorization: *(?=\w+ \S)|(?<!\w )cookie: *(?=[\w.-]+=))([^\r\n\"'\\]+)"
    r"|(?:x-[\w-]*(?:key|token|secret)|api-key): *([^\s\"'\\]+)|bearer +((?=\S*\d)[\w.+/=~-]{8,}))"
)


def names_secret(name: str) -> bool:
    """Whether the name alone says that its value is a secret, as `passwd` and `X-Api-Key` do."""
    return bool(_ALWAYS_SECRET.search(_snake_case(name)))


def is_secret(name: str, value: str, among_credentials: bool = False) -> bool:
    """Whether the whole value is one. In HTTP headers or storage options, every `key` and `token` is."""
    if value.lower() in _NO_CREDENTIAL or _is_placeholder(value):
        return False
    name = _snake_case(name)
    if re.fullmatch(r"-?\d{1,3}(\.\d+)?", value) and not re.search("passw|pwd|secret", name):
        return False  # a score, as in {pass: 1.0, fail: 0}
    if _ALWAYS_SECRET.search(name):
        return not _is_key_file(value)
    if not _TOKEN_OR_KEY.search(name):
        return among_credentials and looks_random(value)
    if among_credentials:
        return not _is_key_file(value)
    # `prompt_key` names a column and `eos_token` is the model's, so the value has to decide.
    if name.endswith("token") and not _MODEL_TOKEN.search(name) and _OPAQUE.fullmatch(value):
        return not _is_key_file(value)
    return looks_random(value)


def looks_random(value: str) -> bool:
    return bool(_RANDOM.fullmatch(value)) and not _is_key_file(value)


def secret_spans(text: str, is_prose: bool = False) -> Iterator[Span]:
    """Where a text holds secrets. Prose, such as a prompt, may say password="x" without giving one."""
    yield from (match.span() for match in _ISSUED_KEY.finditer(text))
    yield from ((login.start(), login.end() - 1) for login in _logins(text))
    yield from (match.span(1) for match in _TOKEN_AS_USER.finditer(text) if looks_random(match[1]))
    for match in _QUERY.finditer(text):
        name, value = match.groups()
        is_signature = len(value) >= 8 and re.search(r"(?i)^(key|sig)$|(token|signature)$", name)
        if is_signature or is_secret(name, value):
            yield match.span(2)
    if is_prose:
        return
    yield from (match.span(match.lastindex or 0) for match in _HEADER.finditer(text))
    for pattern in _NAMED_VALUES:
        for match in pattern.finditer(text):
            group = "bare" if match["quoted"] is None else "quoted"
            if is_secret(match["name"], match[group]):
                yield match.span(group)


def url_passwords(text: str) -> Iterator[str]:
    """Every reading of each URL's password, since any @ may be the one that ends it."""
    for login in _logins(text):
        parts = login["password"].split("@")
        yield from ("@".join(parts[:count]) for count in range(1, len(parts) + 1))


def _logins(text: str) -> Iterator[re.Match[str]]:
    for match in _LOGIN.finditer(text):
        # http://host:8000/users/@me has a port and a path, where http://me:8000/x@host:443 has a password.
        is_host = "." in match["user"] or match["user"] == "localhost" or not _SERVER.match(text, match.end())
        if not (_PORT.match(match["password"]) and is_host):
            yield match


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\s.-]+", "_", name).lower().strip("_")


def _is_placeholder(value: str) -> bool:
    """Such as ${oc.env:KEY}, or what stands in config.yaml for a Python object."""
    return bool(re.fullmatch(r"\$\{.*\}|<Python object .*>", value))


def _is_key_file(value: str) -> bool:
    """A key's path is no secret, but a key in base64 may begin with a slash too."""
    if not value.startswith(("/", "~/", "./")):
        return False
    return value.endswith((".json", ".pem")) or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
