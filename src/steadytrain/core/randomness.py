"""Randomness as a function of (seed, what it is for), so that there is no state to save or to disturb."""

import hashlib
import random
from typing import NamedTuple

import torch


def derive_seed(*parts: int | str) -> int:
    """Mix the parts into a seed that is the same on every machine and unrelated to its neighbours'."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded_generator(*parts: int | str) -> torch.Generator:
    """Return a generator for these parts. It lives on the CPU, so that every kind of device sees the same numbers."""
    return torch.Generator().manual_seed(derive_seed(*parts))


class Draw(NamedTuple):
    """One appearance of one sample in the run, with the randomness that belongs to that appearance."""

    sample: int
    seed: int
    padded_length: int = 0  # the same for all draws of a step: see `Samples.padded_length`

    def generator(self, purpose: str) -> torch.Generator:
        return seeded_generator(self.seed, purpose)

    def rng(self, purpose: str) -> random.Random:
        return random.Random(derive_seed(self.seed, purpose))

    def dice(self, purpose: str) -> random.Random:
        """The name of `rng` in 0.1."""
        return self.rng(purpose)
