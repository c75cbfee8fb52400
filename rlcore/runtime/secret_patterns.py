"""Recognises a secret by the name that it is stored under, or by how it is written in text."""

import os
import re
from collections.abc import Iterator

Span = tuple[int, int]

# These match a name in snake case.
_ALWAYS_SECRET = re.compile(
    r"(password|passwd|passphrase|pass_phrase|passcode|secret|apikey|authorization|credential)s?$"
    r"|(^|_)(pwd|pw|auth|cookie|creds|bearer|jwt)s?$"
    r"|(^|_)(db|pg|ssh)?pass$"
    r"|(^|_)(api|access|secret|private|account|subscription|license|signing|encryption|master|auth)_?keys?$"
    r"|(^|_)(api|access|secret|private|auth|hf|hub|bearer|session|refresh|sas|oauth|security)_?token$"
)
_OTHER_PASS = re.compile(r"(^|_)(first|second|last|final|forward|backward|single|multi|one|two|must|to|if|on)_pass$")
# These endings tell one secret of a kind from another, as in api_key_2 and password_prod.
_QUALIFIERS = re.compile(
    r"(_?\d+|_v\d+|_(prod|production|dev|test|staging|backup|old|new|main|alt|primary|secondary|value|str|b64))$"
)
# These endings name a fact about a secret, as in api_key_env and password_length.
_ABOUT_A_SECRET = re.compile(
    r"_(env|var|file|path|dir|sock|name|header|field|column|type|mode|method|scheme|url|endpoint|length|len|policy"
    r"|rule|pattern|regex|format|prompt|template|hint|weight|penalty|bonus|reward|score|timeout|required|enabled)s?$"
)
_CREDENTIAL_WORD = re.compile(r"(password|passwd|passphrase|api_?key|(access|secret|private)_key|client_secret)s?_")
_AMBIGUOUS_WORD = re.compile(r"(^|_)(secret|pwd|pw|pass|auth|cookie|credential|creds|token)s?_")
_TOKEN_OR_KEY = re.compile(r"(key|(^|_)(token|pat|signature|session))s?$")
_MODEL_TOKEN = re.compile(r"(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|think)_tokens?$")
_NO_CREDENTIAL = {"", "none", "null", "true", "false", "enabled", "disabled", "empty", "anon", "basic", "bearer"}
_RANDOM = re.compile(r"(?=.*(?=[A-Za-z]*\d)[A-Za-z0-9]{12})(?=.*[A-Za-z])[\w.+/=~:-]{16,}")
_GENERATED = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{8}")
_OPAQUE = re.compile(r"(?=.*[A-Za-z])(?=.*\d|.{16})[\w.+/=~:@!#$%&*-]{8,}")

_ISSUED_KEY = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]*[A-Za-z0-9]{16}[\w-]*|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|xox[abpr]-[\w-]{20,}|(AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|wandb_v1_\w{30,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(-----END [A-Z ]*PRIVATE KEY-----|$)"
)
# A password may hold @ and /, so this takes all up to the last @. It stops where a second URL begins.
_LOGIN = re.compile(r"(?<=://)(?!git@)(?P<user>[^\s/:\[]*):(?P<password>(?:(?!\w://)\S)*)@(?=[\w\[/])")
# A password may also hold spaces, unless its first word already ends the URL with a host and a port or path.
_SPACED_LOGIN = re.compile(
    r"(?<=://)(?P<user>[^\s/:\[]*):(?!\S{0,128}@[\w.-]+(?:/|:\d))"
    r"(?P<password>(?:(?!\w://)\S){1,128}(?: +(?:(?!\w://)\S){1,128}){1,7} *)@(?=[\w\[])"
)
# A login without a scheme, as in Go's me:PASSWORD@tcp(host)/db. The second form is a whole setting.
_BARE_LOGIN = re.compile(
    r"(?<![\w/:.@-])(?!mailto:)[\w.-]{1,64}:(?!//)(?P<secret>[^\s\"']{1,256})"
    r"@(?=(?:tcp|unix)?\(|/|(?!sha\d)[\w.-]+(?::\d|/))"
)
_WHOLE_LOGIN = re.compile(r"\A(?!mailto:)[\w.-]+:(?![/\s])(?P<secret>.{6,256})@(?:[\w.-]+|(?:tcp|unix)\(\S*)\Z")
_WEBHOOK = re.compile(
    r"(?i)https?://(?:(?:[\w.-]*\.)?(?:web)?hooks?\.[\w.-]+/|[^\s\"'?]{1,128}?/(?:(?:web)?hooks?/|bot(?=\d+:)))"
    r"(?P<secret>(?=[^\s\"'?]{0,128}[\w-]{12})[^\s\"'?\\]+)"
)
_PORT = re.compile(r"\d{1,5}(?:[/?#\"',;)\]\s]|[.:]\s)")
_SERVER = re.compile(r"[\w.-]+:\d+|[\w-]+(\.[\w-]+)+/")
_TOKEN_AS_USER = re.compile(r"https?://([^\s/:@]+)@")
_QUERY = re.compile(r"[?&]([\w.-]+)=([^&\s\"'\\]+)")

_SIGNING_PARAMETER = re.compile(r"(?i)^(key|sig|code|appid|ticket)$|(token|signature)$")
_VERSION_PARAMETER = re.compile(r"(?i)(rev|revision|ref|commit|sha\d*|hash|version|id|name|model|file|path)$")

_NAME = r"(?P<name>[A-Za-z][\w-]{0,63})"
_QUOTED = r"(?P<quote>\\?[\"'])(?P<quoted>.*?)(?<!\\)(?P=quote)"
# Each pattern is a lookahead, so that an ordinary pair does not swallow a secret one inside its value.
_NAMED_VALUES = [
    # password=x, as in a connection string or a call
    re.compile(rf"(?<![\w?&/-])(?=-*{_NAME}=(?:{_QUOTED}|(?P<bare>\{{[^}}]*\}}(?=;)|[^\s;\"'=][^\s;\"']{{0,4095}})))"),
    # "password": "x", as in JSON or a repr
    re.compile(rf"(?<=[\"'])(?={_NAME}\\?[\"']: ?{_QUOTED})(?P<bare>(?!))?"),
    # --password x, as in a command or the list of its words
    re.compile(rf"(?<![\w-])(?=--{_NAME}(?:[\"']?, ?| +)(?:{_QUOTED}|(?P<bare>[^\s\"',-][^\s\"',\]]*)))"),
]
_COMMAND_PASSWORDS = [
    # curl -u me:x. Digits alone are the user and group of a container.
    re.compile(
        r"(?<![\w-])(?:-[A-Za-z]{0,3}[uU] *|--(?:proxy-)?user[ =]+)(?P<quote>[\"'])?(?!\d+:\d+\b)[\w.@\\-]*(?<!\.py):"
        r"(?!//)(?P<secret>(?(quote)[^\"'\n]+|(?:\"[^\"]*\"|'[^']*'|[^\s\"']+)))"
    ),
    # These programs take a password after a short flag, which means a port or a path in others.
    re.compile(
        r"\b(?:(?:sshpass|docker login|mongosh)\b[^\n|;]{0,128}? -p *|mysql\w*\b[^\n|;]{0,128}? -p"
        r"|redis-cli\b[^\n|;]{0,128}? -a +)(?P<secret>\"[^\"]*\"|'[^']*'|[^\s\"';]+)"
    ),
]
_HEADER = re.compile(
    r"(?i)\b(?:(?:authorization: *(?=\w+ \S)|(?<!\w )cookie: *(?=[\w.-]+=))([^\r\n\"'\\]+)"
    r"|(?:x-[\w-]*(?:key|token|secret)|api-key): *([^\s\"'\\]+)|bearer +((?=\S*\d)[\w.+/=~-]{8,}))"
)


def names_secret(name: str) -> bool:
    """Tell whether the name alone shows that its value is a secret, as `passwd` and `X-Api-Key` do."""
    name = _base_name(name)
    if _ALWAYS_SECRET.search(name):
        return not _OTHER_PASS.search(name)
    return bool(_CREDENTIAL_WORD.search(name)) and not _ABOUT_A_SECRET.search(name)


def is_secret(name: str, value: str, among_credentials: bool = False) -> bool:
    """Tell whether the whole value is a secret.

    `among_credentials` is true inside HTTP headers and storage options, where every `key` and `token` is one.
    """
    if value.lower() in _NO_CREDENTIAL or _is_placeholder(value):
        return False
    name = _base_name(name)
    if re.fullmatch(r"-?\d{1,3}(\.\d+)?", value) and not re.search("(password|passwd|pwd|secret)s?$", name):
        return False  # It is a score, as in {pass: 1.0, fail: 0}.
    if names_secret(name):
        return not _is_key_file(value)
    if not _TOKEN_OR_KEY.search(name):
        # `secret_word` may belong to a game and `auth_github` to a login, so the value has to decide.
        if _AMBIGUOUS_WORD.search(name) and not _ABOUT_A_SECRET.search(name):
            return bool(_GENERATED.search(value) and _OPAQUE.fullmatch(value)) and not _is_key_file(value)
        return (among_credentials or "_key_" in f"_{name}") and looks_random(value)
    if among_credentials:
        return not _is_key_file(value)
    # `prompt_key` names a column and `eos_token` is the model's, so the value has to decide.
    if name.endswith("token") and not _MODEL_TOKEN.search(name) and _OPAQUE.fullmatch(value):
        return not _is_key_file(value)
    return looks_random(value) or (name == "key" and len(value) >= 12 and bool(_GENERATED.match(value)))


def looks_random(value: str) -> bool:
    """Tell whether the value is a long run of letters and digits, as generated keys are."""
    return bool(_RANDOM.fullmatch(value)) and not _is_key_file(value)


def secret_spans(text: str, is_prose: bool = False) -> Iterator[Span]:
    """Yield the start and end of each secret in a text. In prose, such as a prompt, password="x" is not one."""
    yield from (match.span() for match in _ISSUED_KEY.finditer(text))
    yield from ((login.start(), login.end() - 1) for login in _logins(text))
    yield from (match.span(1) for match in _TOKEN_AS_USER.finditer(text) if looks_random(match[1]))
    for match in _QUERY.finditer(text):
        name, value = match.groups()
        is_signature = len(value) >= 8 and _SIGNING_PARAMETER.search(name)
        if is_signature or is_secret(name, value) or (looks_random(value) and not _VERSION_PARAMETER.search(name)):
            yield match.span(2)
    for pattern in (_BARE_LOGIN, _WEBHOOK):
        yield from (match.span("secret") for match in pattern.finditer(text))
    if not is_prose:
        yield from _spans_in_code(text)


def _spans_in_code(text: str) -> Iterator[Span]:
    """Yield the secrets of commands, headers, connection strings and JSON."""
    for pattern in (_WHOLE_LOGIN, *_COMMAND_PASSWORDS):
        yield from (match.span("secret") for match in pattern.finditer(text))
    yield from (match.span(match.lastindex or 0) for match in _HEADER.finditer(text))
    for pattern in _NAMED_VALUES:
        for match in pattern.finditer(text):
            group = "bare" if match["quoted"] is None else "quoted"
            if is_secret(match["name"], match[group]):
                yield match.span(group)


def url_passwords(text: str) -> Iterator[str]:
    """Yield every possible reading of each URL's password, since any @ may be the one that ends it."""
    for login in _logins(text):
        parts = login["password"].split("@")
        yield from ("@".join(parts[:count]) for count in range(1, len(parts) + 1))


def _logins(text: str) -> Iterator[re.Match[str]]:
    for match in (*_LOGIN.finditer(text), *_SPACED_LOGIN.finditer(text)):
        # http://host:8000/users/@me has a port and a path, where http://me:8000/x@host:443 has a password.
        is_host = "." in match["user"] or match["user"] == "localhost" or not _SERVER.match(text, match.end())
        if not (_PORT.match(match["password"]) and is_host):
            yield match


def _base_name(name: str) -> str:
    """Return the name in snake case, without endings such as `_2` and `_prod`."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\s.-]+", "_", name).lower().strip("_")
    while ending := _QUALIFIERS.search(name):
        name = name[: ending.start()]
    return name


def _is_placeholder(value: str) -> bool:
    """Recognise a reference such as ${oc.env:KEY}, and the text that config.yaml stores for a Python object."""
    return bool(re.fullmatch(r"\$\{.*\}|<Python object .*>", value))


def _is_key_file(value: str) -> bool:
    """Tell a key's path, which is no secret, from a key in base64 that happens to begin with a slash."""
    if not value.startswith(("/", "~/", "./")):
        return False
    return value.endswith((".json", ".pem")) or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
