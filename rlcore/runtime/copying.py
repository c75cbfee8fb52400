"""Copies a row's values for users' code, which may change what it is given."""

import copy
from typing import Any

import numpy as np

_CONTAINERS = (dict, list, tuple, set, bytearray, np.ndarray)


def copy_containers(value: Any) -> Any:
    """Copy dicts, lists, tuples, sets and arrays at every depth, and share all other objects.

    `copy.deepcopy` would fail on a row that holds a client or a lock.
    It would also keep a prompt that a list holds several times as one object.
    """
    if not isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = copy_containers(item)
        return copied
    if isinstance(value, list):
        # The check here spares a call for each item of a long list of token ids.
        return [item if type(item) is int else copy_containers(item) for item in value]
    if type(value) is tuple:
        return tuple(copy_containers(item) for item in value)
    return value if isinstance(value, tuple) else copy.deepcopy(value)
