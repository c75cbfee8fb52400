"""The stream of weights, by their Hugging Face names, that feeds both weight sync and export."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from rlcore.contracts import Bucket

BUCKET_BYTES = 2**29


def in_buckets(tensors: Iterable[tuple[str, Tensor]], bucket_bytes: int) -> Iterator[Bucket]:
    """Buckets of at most `bucket_bytes`, but for a larger tensor, which comes alone."""
    bucket: Bucket = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket
