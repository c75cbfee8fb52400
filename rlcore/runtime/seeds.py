"""Derives seeds from what they are for, and never from a rank, a batch slot or the clock."""

import hashlib


def derive_seed(*address: int | str | bytes) -> int:
    """Hash an address, such as a run's seed with a prompt and a sample, to a seed from 0 to 2**63 - 1."""
    digest = hashlib.blake2b(digest_size=8)
    for part in address:
        data = part if isinstance(part, bytes) else str(part).encode()
        digest.update(len(data).to_bytes(8, "little") + data)
    return int.from_bytes(digest.digest(), "little") >> 1
