"""Randomness as a function of (seed, what it is for), so that there is no state to save or to disturb."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """Mix the parts into a seed that is the same on every machine and unrelated to its neighbours'."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded_generator(*parts: int | str) -> torch.Generator:
    """Return a generator for these parts. It lives on the CPU, so that every kind of device sees the same numbers."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_globally(seed: int, devices: bool = True) -> None:
    """Seed the generators that code draws from when it names none: torch's, NumPy's and Python's."""
    (torch.manual_seed if devices else torch.default_generator.manual_seed)(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def global_random_state() -> tuple[object, ...]:
    """Return a value that changes with any draw from those generators."""
    _, keys, *place = np.random.get_state()
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return random.getstate(), bytes(keys), place, [state.numpy().tobytes() for state in states]  # type: ignore[arg-type]


@contextlib.contextmanager
def preserved_randomness() -> Iterator[None]:
    """Let a block draw from the CPU's global generators, or seed them, without moving them for what follows."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Draw(NamedTuple):
    """One appearance of one sample in the run, with the randomness that belongs to that appearance."""

    sample: int
    seed: int
    padded_length: int = 0  # the same for all draws of a step: see `Samples.padded_length`

    def generator(self, purpose: str) -> torch.Generator:
        return seeded_generator(self.seed, purpose)

    def rng(self, purpose: str) -> random.Random:
        return random.Random(derive_seed(self.seed, purpose))
