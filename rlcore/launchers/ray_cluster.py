"""Starts a private Ray cluster or joins an existing one, and reserves resources on it."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from rlcore.errors import RunError, UsageError
from rlcore.launchers.reaper import reaping
from rlcore.runtime.sharing import Shared
from rlcore.runtime.signals import WARNING_SIGNALS, ignoring

_TOKEN = secrets.token_hex(32)  # There is one token for each process, since Ray reads it only once.
_connection = Shared[bool]()


def connected(address: str | None) -> AbstractContextManager[bool]:
    """Return a context that yields whether the cluster is private. A program's own connection is used and left open."""
    return _connection.use(lambda: _connect(address))


@contextmanager
def _connect(address: str | None) -> Iterator[bool]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    address = address or os.environ.get("RAY_ADDRESS")  # `ray job submit` sets this variable.
    settings = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {"address": address, "logging_level": logging.WARNING}
    with ExitStack() as stack:
        if not address:
            # Otherwise Ray listens on every interface, and asks outside addresses where it is running.
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlcore-ray-")))
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            settings |= {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
            options |= {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        on_terminate = signal.getsignal(signal.SIGTERM)
        earlier = set(psutil.Process().children())
        with _environment(settings), ignoring(WARNING_SIGNALS):
            import ray

            # Ray may have been imported before the variable was set.
            ray._private.ray_constants.ENABLE_RAY_CLUSTER &= bool(address)
            try:
                ray.init(**options)
            except ConnectionError as error:
                raise UsageError(f"No Ray cluster answers at {address}. Check launcher.address.\n{error}") from None
        if not address:
            stack.enter_context(reaping(set(psutil.Process().children()) - earlier, home))
        stack.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray has replaced the handler.
        yield not address


def reserve(bundle: dict[str, float], count: int, wait_s: float, private: bool) -> Any:
    """Return a placement group of `count` bundles on as few machines as possible, or raise RunError."""
    import ray

    group = ray.util.placement_group([bundle] * count, strategy="PACK")
    total = ray.cluster_resources()
    hopeless = private and any(count * amount > total.get(name, 0) for name, amount in bundle.items())
    if hopeless or not group.wait(wait_s):
        ray.util.remove_placement_group(group)
        free = ray.available_resources()
        needed = " and ".join(f"{count * amount:g} {name}" for name, amount in bundle.items())
        present = " and ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in bundle)
        raise RunError(
            f"{count} workers need {needed}, but the cluster has {present}. Lower launcher.workers or "
            "launcher.cpus_per_worker, add machines, or wait longer for them with launcher.wait_s."
        )
    return group


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name)
            else:
                os.environ[name] = value
