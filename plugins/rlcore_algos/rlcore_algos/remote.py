"""Holds what the HTTP clients of judges and tools share. Settings name a key's variable, so no file holds the key."""

import ipaddress
import os
import re
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import tenacity

from rlcore import UsageError


def check_url(url: str) -> None:
    """Raise ValueError unless this is an HTTP URL without a login or a query, either of which could hold a key."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError("url must be like http://127.0.0.1:8000/v1, with no key in it. Set api_key_env for one.")


def check_variable(name: str, option: str = "api_key_env") -> None:
    """Raise ValueError if the option seems to hold a key instead of the name of a variable."""
    if not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
        raise ValueError(f"{option} takes the name of an environment variable, in capitals, and not the key.")


def secret(name: str, option: str = "api_key_env") -> str:
    """Read a key from the environment variable `name`. Errors refer to the setting `option`."""
    check_variable(name, option)
    if not (value := os.environ.get(name, "").strip()):
        raise UsageError(f"The environment variable that {option} names is empty. Export the key under that name.")
    return value


def is_local(url: str) -> bool:
    """Tell whether the URL points at this machine, which a proxy could not reach and should not read."""
    host = (urlsplit(url).hostname or "").removesuffix(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> str | None:
    """Return the proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY choose for the URL, or None.

    aiohttp's `trust_env` would do this too, but it would also send the passwords in ~/.netrc.
    """
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or is_local(url) or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def open_session(timeout_s: float | None = None) -> aiohttp.ClientSession:
    """Open a session with no limit on connections, since each client limits its own concurrency."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(timeout_s))


def request_options(url: str, key: str) -> dict[str, Any]:
    """Return a request's key and proxy. The key is not a session header, because aiohttp shows those to the proxy."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return {"headers": headers, "proxy": proxy_for(url), "allow_redirects": False}


def retrying(retries: int, on: type[Exception]) -> tenacity.AsyncRetrying:
    """Return a tool's retry policy: wait 0.25 s, 0.75 s, 1.75 s and so on, then raise the last error."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(on),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_fixed(-0.25),
        reraise=True,
    )


def describe_fault(error: aiohttp.ClientError) -> str:
    """Describe a failed request safely. Some of aiohttp's own messages hold the proxy's URL with its password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy gave status {error.status}"
    is_safe = isinstance(error, aiohttp.ClientConnectorError)  # it names only a host and a port
    return f"{type(error).__name__}: {error}" if is_safe else type(error).__name__
