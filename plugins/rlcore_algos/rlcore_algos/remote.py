"""What the clients of judges and tools have in common. Settings name a key's variable, so that no file holds it."""

import ipaddress
import os
import re
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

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


def is_local(url: str) -> bool:
    """Whether it is plain HTTP to this machine, which a proxy could not reach and should not read."""
    parts = urlsplit(url)
    try:
        address = ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return parts.scheme == "http" and parts.hostname == "localhost"
    return parts.scheme == "http" and (address.is_loopback or address.is_unspecified)


def proxy_for(url: str) -> str | None:
    """By HTTPS_PROXY, HTTP_PROXY and NO_PROXY. aiohttp's trust_env would also send the passwords in ~/.netrc."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or is_local(url) or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def open_session(timeout_s: float | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(timeout_s))


def request_options(url: str, key: str) -> dict[str, Any]:
    """The key goes with each request, because aiohttp also shows a session's headers to the proxy."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return {"headers": headers, "proxy": proxy_for(url), "allow_redirects": False}


def describe_fault(error: aiohttp.ClientError) -> str:
    """Some of aiohttp's messages hold the proxy's URL with its password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy gave status {error.status}"
    is_safe = isinstance(error, aiohttp.ClientConnectorError)  # it names only a host and a port
    return f"{type(error).__name__}: {error}" if is_safe else type(error).__name__
