"""How a length is factored into stages."""

from __future__ import annotations

import math
from itertools import count

LARGEST_PRIME = 256  # above this, one stage's matrix costs more than Bluestein's three transforms
_RADIX = 40  # about where one more pass over memory costs less than the wider matrix


def _primes(n: int) -> list[int]:
    """Largest first. A factor with no divisor up to `LARGEST_PRIME` is left whole."""
    found = []
    for divisor in range(2, LARGEST_PRIME + 1):
        while n % divisor == 0:
            found.append(divisor)
            n //= divisor
    return [n, *found[::-1]] if n > 1 else found[::-1]


def radices(n: int) -> tuple[int, ...] | None:
    """The fewest stages of about equal, moderate size; None if a prime factor is too large.

    Even ones come last: the last digit then tells the halves of the spectrum apart, and the middle bin is exact.
    """
    primes = _primes(n) or [1]
    if primes[0] > LARGEST_PRIME:
        return None
    for stages in count(1):
        sizes = [1] * stages
        for prime in primes:
            sizes[sizes.index(min(sizes))] *= prime
        if all(size <= _RADIX or size in primes for size in sizes):
            break
    return tuple(sorted(sizes, key=lambda size: (size % 2 == 0, -size)))


def smooth_length(least: int) -> int:
    """The shortest length from `least` on that is a power of two times a small odd number."""
    return min(odd << max(0, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5, 9, 15))
