"""A run's output folder: its lock, and the order of writing, renaming and pruning that a kill cannot hurt."""

import contextlib
import dataclasses
import errno
import itertools
import shutil
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError

from steadytrain.core.checkpoints.format import Checkpoint, open_checkpoint, write_manifest
from steadytrain.core.checkpoints.manifest import DamagedCheckpointError, Manifest, read_manifest
from steadytrain.core.checkpoints.names import (
    BEST_FOLDER,
    CHECKPOINT_NAME,
    EARLIER_RUNS,
    EXPORT_PATTERNS,
    LAST_STATE_NAME,
    MANIFEST_NAME,
    OPTIONS_FILE,
    SAMPLES_NAME,
    STEP_EXPORT_NAME,
    WEIGHTS_OF_STEP,
    numbered_folders,
)
from steadytrain.core.checkpoints.reading import RunFolder, manifest_if_readable
from steadytrain.core.console import first_few, say, warn
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_checksum, file_lock, flush_to_disk, real_path, remove_tree, write_atomically
from steadytrain.core.stages import is_out_of_memory


class OutputFolder(RunFolder):
    """Only the first rank uses this."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._staging = path / ".staging"
        self._discard = path / ".discard"
        self._earlier = path / ".earlier"  # has the manifest of an earlier result, until a new one takes its place
        self._earlier_exports: list[Path] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for this run. The system frees the lock when the process dies, however it dies."""
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                # Under filelock 3, the workers of a killed run hold its lock until they have ended too.
                held.enter_context(file_lock(self.path / ".lock", timeout=2))
                remove_tree(self._staging)
                remove_tree(self._discard)
                self._remove_partial_files()
                self._try_saving()
            except TimeoutError:
                raise InputError(
                    f"Another run is writing to {self.path}. Stop it, or use another --output_dir."
                ) from None
            except OSError as error:
                raise InputError(f"--output_dir: cannot write to {self.path}: {error.strerror}.") from error
            yield

    def checkpoints(self) -> list[tuple[int, Path]]:
        """List the checkpoint folders with their steps, oldest first."""
        return numbered_folders(self.path, CHECKPOINT_NAME)

    def latest(self) -> Checkpoint | None:
        for _, path in reversed(self.states()):
            try:
                return open_checkpoint(path)
            except DamagedCheckpointError as error:
                warn(f"{error} Passing over it.")
        return None

    def named(self, name: str) -> Checkpoint:
        if not (path := self.place_of(name)).is_dir():
            present = first_few([found.name for _, found in reversed(self.states())]) or "no checkpoint"
            raise InputError(f"--resume_from_checkpoint: there is no folder {name}. {self.path} holds {present}.")
        checkpoint = open_checkpoint(path)
        if not checkpoint.has_optimizer:
            raise InputError(f"--resume_from_checkpoint: {path} is an output folder. Name a checkpoint inside it.")
        return checkpoint

    def result(self) -> Checkpoint | None:
        """Return the result that an earlier run left here, if it is whole."""
        return _whole_result(self.path)

    def best(self) -> Manifest | None:
        """Return the manifest of the best weights, if they are whole."""
        kept = _whole_result(self.path / BEST_FOLDER)
        return kept.manifest if kept else None

    def holds(self, checkpoint: Checkpoint) -> bool:
        return self.path.resolve() in (checkpoint.path.absolute().parent.resolve(), checkpoint.path.resolve())

    def replaces(self, path: Path) -> bool:
        """Tell whether a run in this folder may move, prune or overwrite what lies at `path`."""
        ours = {BEST_FOLDER, self._staging.name}
        with contextlib.suppress(DamagedCheckpointError):
            ours |= {Path(name).parts[0] for name in read_manifest(self.path).files}
        ours |= {state.name for _, state in self.states()}
        # Both as it is written and where it leads, as either a link or its target may be moved.
        places = {real_path(path), *(real_path(step.parent) / step.name for step in (path, *path.absolute().parents))}
        home = real_path(self.path)
        return real_path(path) == home or any(place.is_relative_to(home / name) for place in places for name in ours)

    def archive_superseded(self, step: int, last_step: int, history: Path) -> None:
        """Set aside what a run would overwrite that continues this folder from `step`, or with -1 does not."""
        will_train = last_step > max(step, 0)
        later = [path for number, path in self.states() if number > step and will_train]
        result, exports = manifest_if_readable(self.path), self._exports()
        self._earlier_exports = [path for path in exports if not STEP_EXPORT_NAME.match(path.name)]
        # An extended run's last state goes when there is a later one, so its result needs keeping too.
        kept_through = step - (will_train and step not in dict(self.checkpoints()))
        superseded = list(result.files) if result and result.step > kept_through else []
        if later or superseded:
            for record in filter(Path.exists, (history, self.path / OPTIONS_FILE)):
                shutil.copyfile(record, self._archive / record.name)
            for name in superseded:  # the result stays in place until there is a new one
                _link_or_copy(self.path / name, self._archive / name)
            for path in reversed(later):
                path.rename(self._archive / path.name.replace("checkpoint", "step"))
            for paths, form in ((sorted(self.path.glob("samples/step-*")), SAMPLES_NAME), (exports, STEP_EXPORT_NAME)):
                for path in paths if will_train else ():
                    if (match := form.match(path.name)) and int(match[1]) > step:
                        self._set_aside(path)
            names = first_few([path.name for path in later] + ["the result"] * bool(superseded))
            say(f"{self._archive} keeps what this run would replace: {names}.")
        if result and will_train:
            self._earlier.mkdir(exist_ok=True)
            (self.path / MANIFEST_NAME).replace(self._earlier / MANIFEST_NAME)

    def rewind_best(self, start: Checkpoint | None, keeps_best: bool) -> None:
        """Make the best weights what they were where the run starts."""
        place, kept = self.path / BEST_FOLDER, self.best()
        if kept and start and self.holds(start) and kept.step <= start.step:
            return
        if kept or (keeps_best and place.exists()):
            self.archive_best()
        if keeps_best and start:
            with self._staged("the best weights"):
                if _link_result(start.path / BEST_FOLDER, self._staging):
                    self._staging.rename(place)

    def archive_best(self) -> None:
        if (self._archive / BEST_FOLDER).exists():
            del self._archive  # the next number serves
        (self.path / BEST_FOLDER).rename(self._archive / BEST_FOLDER)
        for export in self._exports():
            if export.stem == f"{self.path.resolve().name}-{BEST_FOLDER}":
                self._set_aside(export)
        say(f"{self._archive} keeps the earlier {BEST_FOLDER}/.")

    def add_checkpoint(self, write: Callable[[Path], None], manifest: Manifest) -> Path:
        return self._add_state(f"checkpoint-{manifest.step}", write, manifest)

    def add_last_state(self, write: Callable[[Path], None], manifest: Manifest) -> Path:
        return self._add_state(f"last-state-{manifest.step}", write, manifest)

    def add_result(self, write: Callable[[Path], None], manifest: Manifest) -> Manifest:
        with self._staged("the result"):
            write(self._staging)
            manifest = write_manifest(self._staging, manifest)
            self._clear_for(manifest)
            self._put_in_place(manifest, self.path)
            remove_tree(self._earlier)
        return manifest

    def add_best(self, write: Callable[[Path], None], manifest: Manifest) -> Manifest:
        with self._staged("the best weights"):
            write(self._staging)
            manifest = write_manifest(self._staging, manifest)
            self._put_in_place(manifest, self.path / BEST_FOLDER)
        return manifest

    def make_best_the_result(self, result: Manifest) -> Manifest:
        """The manifest stays that of the last step, which tells that the run is finished, and notes whose weights."""
        if not (best := self.best()) or best.step == result.step:
            return result

        def link(staging: Path) -> None:
            for name in best.files:
                _link_or_copy(self.path / BEST_FOLDER / name, staging / name)

        manifest = self.add_result(
            link, dataclasses.replace(result, options=result.options | {WEIGHTS_OF_STEP: best.step})
        )
        say(f"The result in {self.path} now holds the weights of step {best.step}.")
        return manifest

    def prune(self, keep: int | None, protected: Collection[str]) -> None:
        paths = [path for _, path in self.checkpoints() if "epoch" not in path.name and path.name not in protected]
        outgrown = [path for _, path in self.states()[:-1] if LAST_STATE_NAME.fullmatch(path.name)]
        for path in [*(paths[:-keep] if keep else []), *(path for path in outgrown if path.name not in protected)]:
            try:
                path.rename(self._discard)  # so that no half-deleted folder ever bears a checkpoint's name
                remove_tree(self._discard)
            except OSError as error:
                warn(f"Could not remove {path}: {error.strerror}.")

    def _add_state(self, name: str, write: Callable[[Path], None], manifest: Manifest) -> Path:
        with self._staged(name):
            write(self._staging)
            write_manifest(self._staging, manifest)
            if manifest.options.get("keep_best"):  # later steps replace them, and a run may go back to this one
                _link_result(self.path / BEST_FOLDER, self._staging / BEST_FOLDER)
            self._staging.rename(self.path / name)
            flush_to_disk(self.path)
        return self.path / name

    def _exports(self) -> list[Path]:
        return sorted(path for pattern in EXPORT_PATTERNS for path in self.path.glob(pattern))

    def _clear_for(self, result: Manifest) -> None:
        """Set aside an earlier result's exports and other files, and files in the way that no run of ours wrote.

        What is the base model of this result stays.
        """
        manifest = manifest_if_readable(self.path) or manifest_if_readable(self._earlier)
        earlier = {name: file.get("xxh3") for name, file in manifest.files.items()} if manifest else {}
        models = (value for name, value in result.options.items() if name.endswith("_name_or_path") and value)
        bases = {real_path(Path(model).expanduser()) for model in models}
        files = [self.path / name for name in earlier if name not in result.files]
        files = [path for path in files if bases.isdisjoint(real_path(path).parents)]
        in_the_way = {name: self.path / name for name in result.files if (self.path / name).is_file()}
        files += [path for name, path in in_the_way.items() if earlier.get(name) != file_checksum(path)]
        if paths := [path for path in (*files, *self._earlier_exports) if path.exists()]:
            for path in paths:
                self._set_aside(path)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
            say(f"{self._archive} keeps the earlier {first_few([path.name for path in paths])}.")

    def _put_in_place(self, manifest: Manifest, place: Path) -> None:
        """Move the staged files one by one, each whole, and the manifest last."""
        for name in (*manifest.files, MANIFEST_NAME):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(place / name)
        flush_to_disk(place)

    def _remove_partial_files(self) -> None:
        """Remove what a kill left of `write_atomically`. Other folders in here may belong to a live run."""
        for place in ("", "samples/**/", "kohya/"):
            for path in filter(Path.is_file, self.path.glob(f"{place}.{'[0-9a-f]' * 32}.partial")):
                path.unlink()

    def _try_saving(self) -> None:
        """Do now what a checkpoint will: some mounted drives cannot rename a folder, or replace a file."""
        try:
            self._staging.mkdir()
            for _ in range(2):
                write_atomically(self._staging / "trial", b"trial")
            flush_to_disk(self._staging)
            self._staging.rename(self._discard)
        finally:
            remove_tree(self._staging)
            remove_tree(self._discard)

    @cached_property
    def _archive(self) -> Path:
        places = (self.path / EARLIER_RUNS / str(number) for number in itertools.count(1))
        archive = next(place for place in places if not place.exists())
        archive.mkdir(parents=True)
        return archive

    def _set_aside(self, path: Path) -> None:
        place = self._archive / path.relative_to(self.path)
        if place.exists():  # as the copy of a superseded result
            path.unlink()
        else:
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, place)

    @contextlib.contextmanager
    def _staged(self, what: str) -> Iterator[None]:
        try:
            self._staging.mkdir()
            yield
        except (OSError, SafetensorError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            free = shutil.disk_usage(self.path).free / 1e6
            is_full = not isinstance(error, OSError) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise InputError(
                f"Could not write {what} in {self.path}, where {free:,.0f} MB are free: {error}\nEarlier checkpoints "
                f"are untouched. {'Free some disk space' if is_full else 'Check that drive'} and add "
                "--resume_from_checkpoint latest."
            ) from error
        finally:
            remove_tree(self._staging)


def _whole_result(folder: Path) -> Checkpoint | None:
    with contextlib.suppress(DamagedCheckpointError):
        return open_checkpoint(folder) if (folder / MANIFEST_NAME).exists() else None
    return None


def _link_result(source: Path, destination: Path) -> bool:
    with contextlib.suppress(DamagedCheckpointError):
        for name in (*read_manifest(source).files, MANIFEST_NAME):
            _link_or_copy(source / name, destination / name)
        return True
    return False


def _link_or_copy(source: Path, destination: Path) -> None:
    if source.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            destination.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, destination)
