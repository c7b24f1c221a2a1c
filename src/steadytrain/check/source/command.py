"""Read files and folders, and print the findings, print their patch or apply it."""

from __future__ import annotations

import dataclasses
import difflib
import io
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

from steadytrain.check.report import Finding, Place, counted
from steadytrain.check.source.rules import mended, suspicions
from steadytrain.check.source.script import Script

# No rule speaks without one of these, and most files of a repository need not be parsed.
SIGNS = re.compile(rb"backward|clip_grad|_state_pre_hook|rmtree|unlink|os\.remove")
OTHERS_CODE = ("pyvenv.cfg", "conda-meta")
CAVEAT = "These are suspicions from reading. A run confirms them: steadytrain check SCRIPT --its_flags"


@dataclasses.dataclass
class SourceFinding(Finding):
    fixable: bool = False

    def text(self) -> str:
        return super().text() + "\n           --fix makes this change." * self.fixable


@dataclasses.dataclass
class Reading:
    files: int = 0
    findings: list[SourceFinding] = dataclasses.field(default_factory=list)
    fixed: list[SourceFinding] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    def text(self, verb: str) -> str:
        parts = [finding.text() for finding in self.findings]
        if self.fixed:
            parts.append("\n".join(f"{verb} {item.kind} at {item.file}:{item.line}" for item in self.fixed))
        found = counted(len(self.findings), "finding") if self.findings else "No finding"
        total = f"{found}{' left' * bool(self.fixed)} in {counted(self.files, 'file')}."
        if fixable := sum(finding.fixable for finding in self.findings):
            total += f" --fix mends {fixable:,}, and --diff shows how."
        caveat = CAVEAT if self.findings else "Reading finds only known patterns. A run checks more."
        return "\n\n".join([*parts, f"{total}\n{caveat}"])


def check_source(paths: list[str], fix: bool = False, diff: bool = False, json_file: Path | None = None) -> int:
    """Return the exit code. With `diff`, stdout holds the patch alone."""
    if json_file and (json_file.suffix == ".py" or json_file.is_dir() or not json_file.parent.is_dir()):
        print(f"error: --json: {json_file} must name a report, not a script, in a folder that exists.", file=sys.stderr)
        return 2
    reading = Reading()
    files = {file.resolve(): file for path in paths for file in _python_files(Path(path), reading.errors)}
    for file in files.values():
        try:
            _read(file, reading, str(file) in map(os.path.normpath, paths), fix, diff)
        except Exception as error:  # one odd file must not end the reading of a repository
            cause = getattr(error, "strerror", None) or str(error).replace("<unknown>, ", "")
            reading.errors.append(f"{file} was left alone: {cause}.")

    stream: Any = sys.stderr if diff else sys.stdout
    stream.reconfigure(errors="backslashreplace")
    if reading.files:
        print(reading.text("Would fix" if diff else "Fixed"), file=stream, flush=True)
    if json_file:
        try:
            json_file.write_text(json.dumps(dataclasses.asdict(reading), indent=2) + "\n")
        except OSError as error:
            reading.errors.append(f"--json: cannot write {json_file}: {error.strerror}.")
    for message in reading.errors:
        print(f"error: {message}", file=sys.stderr)
    return 1 if (reading.fixed if diff else reading.findings) else 2 if reading.errors else 0


def _python_files(path: Path, errors: list[str]) -> list[Path]:
    if path.is_file() and path.suffix != ".ipynb":
        return [path]
    files = list(_search(path, errors)) if path.is_dir() else []
    if not files:
        errors.append(f"{path} is no Python file, and holds none." if path.exists() else f"There is no {path}.")
    return files


def _search(folder: Path, errors: list[str]) -> Iterator[Path]:
    """Links and environments are passed over, so that a fix changes only what belongs to the folder."""
    for root, folders, files in os.walk(folder, onerror=lambda error: errors.append(str(error))):
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".")
            and name not in ("site-packages", "node_modules")
            and not any(os.path.lexists(Path(root, name, mark)) for mark in OTHERS_CODE)
        ]
        paths = (Path(root, name) for name in sorted(files) if name.endswith(".py") and not name.startswith("."))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _read(file: Path, reading: Reading, is_named: bool, fix: bool, diff: bool) -> None:
    data = file.read_bytes()
    script = Script(data if is_named or SIGNS.search(data) else b"")
    found = _findings(file, script)
    reading.files += 1
    try:
        if (fix or diff) and (fixed := [finding for finding in found if finding.fixable]):
            result = mended(script)
            if diff:
                sys.stdout.buffer.write(patch(file, data, result.data))
            else:
                _replace(file.resolve(), data, result.data)
            reading.fixed += fixed
            found = [finding for finding in found if not finding.fixable] if diff else _findings(file, result)
    finally:
        reading.findings += found


def _findings(file: Path, script: Script) -> list[SourceFinding]:
    findings = []
    for item in suspicions(script):
        finding = SourceFinding(item.kind, item.summary, item.cost, item.fix, fixable=bool(item.edits))
        finding.at(Place(str(file), item.node.lineno, script.lines[item.node.lineno - 1].strip()))
        findings.append(finding)
    return findings


def patch(file: Path, old: bytes, new: bytes) -> bytes:
    """In the form that `git apply` and `patch -p1` take."""
    path = os.path.relpath(file)
    name = os.fsencode(str(file.resolve()).lstrip("/") if path.startswith("..") else path) + b"\t" * (" " in path)
    sides = [io.BytesIO(data).readlines() for data in (old, new)]
    lines = difflib.diff_bytes(difflib.unified_diff, sides[0], sides[1], b"a/" + name, b"b/" + name, n=2)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _replace(file: Path, old: bytes, new: bytes) -> None:
    """Write, then rename: at any moment the file is whole, either as it was or mended."""
    if not os.access(file, os.W_OK):
        raise ValueError("it is read-only")
    with tempfile.TemporaryDirectory(prefix=".steadytrain-", dir=file.parent) as folder:
        draft, status = Path(folder, file.name), file.stat()
        with draft.open("wb") as stream:
            stream.write(new)
            stream.flush()
            os.fsync(stream.fileno())
        if (draft.stat().st_uid, draft.stat().st_gid) != (status.st_uid, status.st_gid):
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copymode(file, draft)
        if file.read_bytes() != old:
            raise ValueError("it changed while it was being read")
        draft.replace(file)
