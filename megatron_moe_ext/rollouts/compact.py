"""Expert ids in the fewest whole bytes, for files and pickles.

With 256 experts a byte has no spare value for -1, so missing routes travel beside the ids as a
deflated bit mask, which is a few dozen bytes for an ordinary sequence.
"""

import zlib

import numpy as np


def compress(ids: np.ndarray) -> tuple[np.ndarray, bytes]:
    """`ids` as unsigned integers of the same shape, with 0 for -1, and the mask of the -1s."""
    dtype = np.min_scalar_type(int(ids.max(initial=0)))
    return np.maximum(ids, 0).astype(dtype), zlib.compress(np.packbits(ids < 0).tobytes())


def restore_missing(ids: np.ndarray, missing: bytes) -> None:
    """Write the -1s of `compress` back into the signed array `ids`."""
    bits = np.frombuffer(zlib.decompress(missing), np.uint8)
    ids[np.unpackbits(bits)[: ids.size].view(bool).reshape(ids.shape)] = -1
