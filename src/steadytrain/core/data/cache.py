"""A disk cache of tensors, keyed by everything that they were computed from."""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from huggingface_hub.constants import HF_ASSETS_CACHE

from steadytrain.core.console import warn
from steadytrain.core.files import make_private, private_files, stamp_of_files, write_atomically
from steadytrain.core.options.shared import CacheOptions

CHECKSUM_BYTES = 8
# What this and earlier releases keep in the cache's root.
_OUR_NAMES = {"encoded", "image-sizes", "memory-checks", "single-file", "speech", "speech-codes"}


def cache_root(options: CacheOptions) -> Path:
    """Give our folder, closed to other users: it holds copies of photos, and what was said and written."""
    root = Path(options.cache_dir or os.environ.get("HF_ASSETS_CACHE", HF_ASSETS_CACHE)).expanduser() / "steadytrain"
    with contextlib.suppress(OSError):
        inside = list(root.iterdir()) if root.is_dir() else []
        ours = [path for path in inside if path.name in _OUR_NAMES]
        # With `--cache_dir .`, this may be the user's copy of the package.
        for folder in [root] if ours == inside else ours:
            make_private(folder)
    return root


def cache_key(*parts: object) -> str:
    """Hash the parts: bytes as they are, and anything else by its repr."""
    digests = (xxhash.xxh3_128_digest(part if isinstance(part, bytes) else ascii(part).encode()) for part in parts)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def files_identity(paths: Iterable[Path]) -> str:
    """Key a model's files, whatever their order and whichever links lead to them."""
    return stamp_of_files((str(path.resolve()) for path in sorted(paths) if path.is_file()), "")


class TensorCache:
    """One file an entry, renamed into place and checked on reading, so any number of runs may share it or be killed.

    Near the size limit, the entries that have gone unused longest make room. Those that this run has used stay:
    evicting them would leave nothing to hit in the next epoch.
    """

    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        self.is_full = False
        self._started = time.time() - 1  # file times are coarser than the clock
        self._allowance = 0.0  # bytes that may be written before the folder is measured again

    def __contains__(self, key: str) -> bool:
        try:
            os.utime(self._path(key))  # whoever asks is about to need it
        except OSError:
            return False
        return True

    def get(self, key: str) -> tuple[torch.Tensor, ...] | None:
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        payload = data[CHECKSUM_BYTES:]
        if xxhash.xxh3_64_digest(payload) != data[:CHECKSUM_BYTES]:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        tensors = safetensors.torch.load(payload)
        return tuple(tensors[str(place)] for place in range(len(tensors)))

    def put(self, key: str, tensors: Sequence[torch.Tensor]) -> None:
        """Store an entry if there is room. Without room the cache stops growing, and says so once."""
        if self.is_full:
            return
        payload = safetensors.torch.save({str(n): item.detach().cpu().contiguous() for n, item in enumerate(tensors)})
        size = len(payload) + CHECKSUM_BYTES
        try:
            if size > self._allowance:
                self._allowance = self._make_room(max(size, self.limit_bytes / 20))
            if size > self._allowance:
                raise OSError(0, f"it has reached --cache_limit_gb {self.limit_bytes / 1e9:g}")
            with private_files():
                self._path(key).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path(key), xxhash.xxh3_64_digest(payload) + payload, durable=False)
            self._allowance -= size
        except OSError as error:
            self.is_full = True
            warn(f"The cache in {self.folder} takes no more ({error.strerror}). The rest is encoded as it comes.")

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def _make_room(self, wanted: float) -> float:
        """Evict old entries until `wanted` bytes are free, and return how many of them are."""
        entries = []
        for path in self.folder.glob("??/*"):
            with contextlib.suppress(FileNotFoundError):  # another run may be evicting too
                stat = path.stat()
                entries.append((stat.st_mtime, stat.st_size, path))
        free = self.limit_bytes - sum(size for _, size, _ in entries)
        for last_used, size, path in sorted(entries):
            if free >= wanted or last_used >= self._started:
                break
            path.unlink(missing_ok=True)
            free += size
        return min(free, wanted)
