"""A seeded permutation that is computed, not stored.

Checkpoints depend on this order, so it uses no library's random stream, and must never change.
"""

import hashlib

_ROUNDS = 6


def shuffled(index: int, size: int, key: str) -> int:
    """Return element `index` of the permutation of `range(size)` that `key` selects.

    >>> sorted(shuffled(index, 5, "key") for index in range(5))
    [0, 1, 2, 3, 4]
    """
    # A Feistel network permutes a power-of-four range; repeating it lands back inside `size`.
    bits = max((size - 1).bit_length() + 1, 8) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << bits | right
        if index < size:
            return index
