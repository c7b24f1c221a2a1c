"""State that a script changes itself, and that checkpoints hold beside the trained weights."""

import contextlib
import io
import pickle
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.utils._pytree import tree_leaves

from steadytrain.core.checkpoints.format import KEPT_FOLDER, Checkpoint
from steadytrain.core.console import first_few
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.models.checksums import checksums
from steadytrain.core.models.nonfinite import require_finite_weights

BUFFERS = "trained-buffers"  # no name that a script can give


class KeptTensor:
    """Refers to a tensor weakly, and so notices a script that has put another in its place."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._name, self._tensor = name, weakref.ref(tensor)

    def state_dict(self) -> dict[str, torch.Tensor]:
        if (tensor := self._tensor()) is None:
            raise InputError(
                f"The script no longer has the tensor that it gave to `run.keep({self._name!r}, ...)`. Change it in "
                "place, as with `copy_` or `+=`."
            )
        return {"tensor": tensor.detach()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        tensor, saved = self.state_dict()["tensor"], state["tensor"]
        if saved.shape != tensor.shape:
            raise ValueError(f"it has shape {list(saved.shape)} there and {list(tensor.shape)} here")
        tensor.copy_(saved)


class TrainedBuffers:
    """Each rank has statistics of its own in them, and the files of the weights hold only the first rank's."""

    def __init__(self, tensors: Callable[[], dict[str, torch.Tensor]]) -> None:
        self._tensors = tensors

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: item for name, item in self._tensors().items() if not isinstance(item, torch.nn.Parameter)}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        for name, buffer in self.state_dict().items():
            buffer.copy_(state[name])


class KeptState:
    """Each thing is in `kept/<name>.pt`, and in `kept/<name>.<rank>.pt` for a rank on which it differs."""

    def __init__(self, runtime: Runtime, resumed: Checkpoint | None) -> None:
        self.things: dict[str, Any] = {}
        self._runtime = runtime
        self._resumed = resumed if resumed and resumed.has_optimizer else None  # a result is not trained on
        files = map(Path, resumed.manifest.files if resumed and resumed.manifest else ())
        self._saved = {path.stem for path in files if path.parent == Path(KEPT_FOLDER)}

    def add(self, name: str, thing: Any) -> None:
        if name in self.things or not name.isidentifier():
            raise InputError(f"`run.keep`: {name!r} is taken, or is no plain word. Give it another name.")
        if isinstance(thing, torch.Tensor):
            thing = KeptTensor(name, thing)
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise InputError(
                f"`run.keep`: {name} is a {type(thing).__name__}. Make it a tensor, or give it `state_dict` and "
                "`load_state_dict`."
            )
        if self._resumed and name not in self._saved:
            raise InputError(
                f"Cannot resume from {self._resumed.path}: it was written without `run.keep({name!r}, ...)`, so that "
                "state is lost. Start a new run, if you like from its weights."
            )
        self._restore(name, thing)

    def add_buffers(self, tensors: Callable[[], dict[str, torch.Tensor]]) -> None:
        if (buffers := TrainedBuffers(tensors)).state_dict():
            self._restore(BUFFERS, buffers)

    def require_all_restored(self) -> None:
        lost = sorted(name for name in self._saved - self.things.keys() if name.isidentifier())
        if lost and self._resumed:
            raise InputError(
                f"Cannot resume from {self._resumed.path}: it holds {first_few(lost)}, which this script does not give "
                "to `run.keep`."
            )

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for thing in self.things.values() for leaf in _leaves(thing) if isinstance(leaf, torch.Tensor)]

    def fingerprints(self) -> dict[str, object]:
        """Return what changes with each thing, and is cheap enough for every step."""
        return {name: _fingerprint(thing) for name, thing in self.things.items()}

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever the block changes."""
        before, copies = self.fingerprints(), {name: self._dump(name) for name in self.things}
        try:
            yield
        finally:
            for name, now in self.fingerprints().items():
                if now != before[name]:
                    self.things[name].load_state_dict(self._parse(self.things[name], copies[name]))

    def require_storable(self) -> None:
        """Find out now, not on resuming, that a state holds more than can be read without running code."""
        for name, thing in self.things.items():
            if any(hasattr(leaf, "to_local") for leaf in _leaves(thing)):
                raise InputError(f"`run.keep`: {name} is sharded by FSDP2. Keep it whole, with `.to(run.device)`.")
            try:
                if not isinstance(thing, torch.nn.Module):
                    self._parse(thing, self._dump(name))
            except (pickle.PickleError, TypeError, AttributeError) as error:
                raise InputError(
                    f"`run.keep`: the `state_dict` of {name} may hold only tensors, and Python's own numbers, strings, "
                    "lists and dicts."
                ) from error

    def writer(self, step: int) -> Callable[[Path], None]:
        """Collect what differs on the other ranks, and return the function with which the first one writes all."""
        ranks, theirs = self._runtime.ranks, dict[str, bytes]()
        self.require_storable()
        for name, thing in self.things.items() if ranks.count > 1 else ():
            hashes = ranks.gather(_exact_hash(thing))
            own = {f"{name}.{ranks.index}": self._dump(name)} if hashes[ranks.index] != hashes[0] else {}
            theirs |= {stem: content for files in ranks.gather(own) for stem, content in files.items()}

        def write(folder: Path) -> None:
            for name, thing in self.things.items():
                if isinstance(thing, torch.nn.Module):
                    require_finite_weights(dict(thing.named_parameters(name)), step)
                (folder / KEPT_FOLDER).mkdir(exist_ok=True)
                torch.save(thing.state_dict(), folder / KEPT_FOLDER / f"{name}.pt")
            for stem, content in theirs.items():
                (folder / KEPT_FOLDER / f"{stem}.pt").write_bytes(content)

        return write

    def _restore(self, name: str, thing: Any) -> None:
        self.things[name] = thing
        stem = next((stem for stem in (f"{name}.{self._runtime.ranks.index}", name) if stem in self._saved), None)
        if not (self._resumed and stem):
            return
        try:
            thing.load_state_dict(self._parse(thing, (self._resumed.path / KEPT_FOLDER / f"{stem}.pt").read_bytes()))
        except (pickle.UnpicklingError, RuntimeError, LookupError, ValueError) as error:
            raise InputError(f"Cannot resume from {self._resumed.path}: its {name} does not fit: {error}") from error

    def _dump(self, name: str) -> bytes:
        torch.save(self.things[name].state_dict(), content := io.BytesIO())
        return content.getvalue()

    def _parse(self, thing: Any, content: bytes) -> Any:
        """A module copies what it is given. Anything else may adopt it, so what was on a device goes to this rank's."""
        device = torch.device("cpu") if isinstance(thing, torch.nn.Module) else self._runtime.device

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        return torch.load(io.BytesIO(content), map_location=place, weights_only=True)


def _leaves(thing: Any) -> list[Any]:
    return tree_leaves(thing.state_dict())


def _fingerprint(thing: Any) -> object:
    """torch's count of changes in place shows those that only move values about."""
    leaves = _leaves(thing)
    plain = [leaf._version if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves]
    return plain, checksums(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def _exact_hash(thing: Any) -> int:
    digest = xxhash.xxh3_128()
    for leaf in _leaves(thing):
        is_tensor = isinstance(leaf, torch.Tensor)
        digest.update(
            leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() if is_tensor else repr(leaf).encode()
        )
    return digest.intdigest()
