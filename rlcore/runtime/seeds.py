"""Addressed randomness: a seed depends on what it is for, never on a rank, a batch slot or the clock."""

import hashlib


def derive_seed(*address: int | str | bytes) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in address:
        data = part if isinstance(part, bytes) else str(part).encode()
        digest.update(len(data).to_bytes(8, "little") + data)
    return int.from_bytes(digest.digest(), "little") >> 1
