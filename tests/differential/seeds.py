"""The seeds of a batch of random programs."""

import math
import random


def seeds_of(config, batch, size, longer=1):
    """With `--long` they are new ones, and `longer` times as many."""
    first = batch * size
    if config.getoption("--long"):
        size = math.ceil(longer * size * config.getoption("--long-factor"))
        first = random.SystemRandom().randrange(10**6, 10**12)
    return range(first, first + size)
