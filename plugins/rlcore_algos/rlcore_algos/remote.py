"""What the clients of judges and tools have in common. Settings name a key's variable, so that no file holds it."""

import os
import re
from urllib.parse import urlsplit

import aiohttp

from rlcore import UsageError


def check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError("url must be like http://127.0.0.1:8000/v1, with no key in it. Set api_key_env for one.")


def check_variable(name: str, option: str = "api_key_env") -> None:
    if not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
        raise ValueError(f"{option} takes the name of an environment variable, in capitals, and not the key.")


def secret(name: str, option: str = "api_key_env") -> str:
    check_variable(name, option)
    if not (value := os.environ.get(name, "").strip()):
        raise UsageError(f"The environment variable that {option} names is empty. Export the key under that name.")
    return value


def open_session(key: str, timeout_s: float | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(timeout_s),
    )
