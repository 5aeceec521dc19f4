"""Digests that are equal in every process, for seeds, cache keys and fingerprints."""

import xxhash
from torch import Tensor


class RawText(str):
    """A string that `compute_digest` hashes verbatim, without the quotes and escapes of `repr`."""

    def __repr__(self) -> str:
        return str(self)


def compute_digest(*values: object) -> str:
    """Hash values with the 128-bit XXH3 function.

    Args:
        *values: Tensors, hashed by content, shape and dtype; or values with a stable `repr`.

    Returns:
        32 hexadecimal digits.
    """
    hasher = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, Tensor):
            hasher.update(value.detach().cpu().numpy().ravel().data)
            value = (tuple(value.shape), str(value.dtype))
        hasher.update(repr(value).encode())
    return hasher.hexdigest()


def derive_seed(*keys: object) -> int:
    """Derive an independent seed for each purpose, as in `derive_seed(seed, "noise", epoch)`.

    Args:
        *keys: A seed, and values with a stable `repr` that identify the purpose.

    Returns:
        A non-negative 60-bit integer.
    """
    return int(compute_digest(*keys)[:15], 16)
