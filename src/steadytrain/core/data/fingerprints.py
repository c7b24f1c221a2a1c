"""Short digests of a run's data and base model, by which a resumed run tells what has changed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from steadytrain.core.files import sampled_checksum

MOST_ROWS_FINGERPRINTED = 20_000
MOST_ROWS_REMEMBERED = 1000
ROW_ORDER = "the order or pairing of its rows"


class NamedRows(Protocol):
    def name(self, index: int) -> str: ...


def fingerprint_rows(count: int, columns: Mapping[str, Callable[[int], object]]) -> dict[str, str]:
    """Digest each column without regard to order, so that a renamed file does not count as an edited caption."""
    rows = range(0, count, -(-count // MOST_ROWS_FINGERPRINTED) or 1)
    cells = {title: _hash_texts(repr(read(row)) for row in rows) for title, read in columns.items()}
    digests = {title: xxhash.xxh3_64_hexdigest(np.sort(hashes).tobytes()) for title, hashes in cells.items()}
    return digests | {ROW_ORDER: xxhash.xxh3_64_hexdigest(b"".join(hashes.tobytes() for hashes in cells.values()))}


def digest_rows(count: int, name: Callable[[int], str], content: Callable[[int], object]) -> str:
    """Digest each row's content. Of many rows, the names pick some, so that a set that grows keeps picking those."""
    rows = np.argsort(_hash_texts(map(name, range(count))), kind="stable")[:MOST_ROWS_REMEMBERED]
    return np.sort(_hash_texts(repr(content(row)) for row in rows.tolist()).astype("<u4")).tobytes().hex()


def share_their_rows(before: str, now: str) -> bool:
    """Tell from `digest_rows` whether the larger of two sets holds at least half of the smaller."""
    picks = [np.frombuffer(bytes.fromhex(text), "<u4") for text in (before, now)]
    shared = len(np.intersect1d(picks[0], picks[1]))
    if max(map(len, picks)) == MOST_ROWS_REMEMBERED:  # picks from sets of very different sizes meet in few rows
        return shared > 0
    return 2 * shared >= min(len(np.unique(rows)) for rows in picks)


def fingerprint_weights(files_by_role: Mapping[str, Iterable[Path]]) -> dict[str, str]:
    """Go by content: a model that was moved, or downloaded again, is still the same."""
    digests = {}
    for role, paths in files_by_role.items():
        digest = xxhash.xxh3_64()
        for path in sorted(paths):
            with path.open("rb") as file:
                digest.update(sampled_checksum(file, blocks=1024).encode())
        digests[f"the weights of its {role}"] = digest.hexdigest()
    return digests


def changed_parts(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    parts = [title for title, digest in now.items() if before.get(title, digest) != digest]
    return [title for title in parts if title != ROW_ORDER] or parts


def hash_names(samples: NamedRows, indices: np.ndarray) -> np.ndarray:
    return _hash_texts(map(samples.name, indices.tolist()))


def seen_first(samples: NamedRows, order: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, int]:
    """Move the samples with these hashed names to the front of an epoch's order, and count them."""
    left, is_seen = Counter(seen.tolist()), np.zeros(len(order), dtype=bool)
    for slot, name in enumerate(hash_names(samples, order).tolist()):
        if left[name]:  # a name can come several times in an epoch
            left[name] -= 1
            is_seen[slot] = True
    return np.concatenate([order[is_seen], order[~is_seen]]), int(is_seen.sum())


def _hash_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts), "<u8")
