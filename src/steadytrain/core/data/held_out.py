"""`--eval_fraction`: which samples are held out."""

from collections.abc import Iterable

import numpy

from steadytrain.core.errors import InputError
from steadytrain.core.randomness import derive_seed


def choose_held_out(identities: Iterable[object], fraction: float, remedy: str) -> numpy.ndarray:
    """Give the rows to hold out, in the order of their hashes, so that the first few are a fair sample too.

    A row is chosen by the hash of its identity alone. Other rows and the run's seed play no part, so that runs can be
    compared, and copies of a sample fall on the same side.
    """
    hashes = numpy.fromiter((derive_seed("held out", str(identity)) / 2**63 for identity in identities), float)
    is_held = ((hashes < fraction) & (hashes < hashes.max())) | (hashes == hashes.min())  # neither side may be empty
    if is_held.all():
        raise InputError(f"--eval_fraction would leave nothing to train on. {remedy}")
    held = numpy.flatnonzero(is_held)
    return held[numpy.argsort(hashes[held], kind="stable")]
