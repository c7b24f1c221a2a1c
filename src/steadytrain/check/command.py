"""Start the watched script in a process of its own, and collect the report. This side does not import torch."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from steadytrain.check.report import KINDS, Report, Request, Unchecked
from steadytrain.isolation.bare_package import bare_program
from steadytrain.isolation.landlock import landlock_version

REQUEST_FILE, SECOND_REQUEST_FILE, REPORT_FILE = "request.json", "second.json", "report.json"
RESUME = "resume_repeats_samples"
ABRUPT_END = "The script's process ended abruptly."


def run_check(request: Request, json_file: Path | None = None) -> int:
    """Print the report, and return the exit code."""
    if fault := _fault_of_flags(request, json_file):
        return _fail(fault)
    if not landlock_version():
        print(
            "warning: without Landlock (Linux 5.19), programs that the script starts can still change your files.",
            file=sys.stderr,
        )
    report = check_script(request)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(f"\n{report.text()}", flush=True)
    if report.error:
        print(f"error: {report.error}", file=sys.stderr)
    if json_file:
        try:
            json_file.write_text(report.to_json())
        except OSError as error:
            return _fail(f"--json: cannot write {json_file}: {error.strerror}.")
    return report.exit_code


def check_script(request: Request) -> Report:
    if not Path(request.script).is_file():
        return _not_run(
            request, f"There is no file {request.script}. Give the Python script itself, without a launcher."
        )
    scratch = Path(tempfile.mkdtemp(prefix="steadytrain-")).resolve()
    try:
        report = _watch(request, scratch)
        if (second := scratch / SECOND_REQUEST_FILE).exists() and not report.error:
            print("\nnote: The script is started again, to see how it resumes.", file=sys.stderr, flush=True)
            _add_resume(report, _watch(Request(*json.loads(second.read_text())), scratch))
        return report
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _watch(request: Request, scratch: Path) -> Report:
    (scratch / REQUEST_FILE).write_text(json.dumps(request))
    stored = scratch / REPORT_FILE
    stored.unlink(missing_ok=True)
    code = run_child(scratch)
    report = Report.from_json(stored.read_text()) if stored.exists() else _not_run(request, ABRUPT_END)
    if report.error == ABRUPT_END:
        report.error += f" It was killed by signal {-code}." if code < 0 else f" Its exit code was {code}."
    return report


def _add_resume(report: Report, second: Report) -> None:
    report.not_checked = [item for item in report.not_checked if item.kind != RESUME]
    if findings := [finding for finding in second.findings if finding.kind == RESUME]:
        report.findings += findings
    elif RESUME in second.passed:
        report.passed = [kind for kind in KINDS if kind in (RESUME, *report.passed)]
    elif second.error:
        report.not_checked.append(Unchecked(RESUME, f"The second run did not get far enough. {second.error}"))
    else:
        report.not_checked += [item for item in second.not_checked if item.kind == RESUME]


def run_child(scratch: Path) -> int:
    """The script's output goes to stderr, which leaves stdout to the report."""
    command = [sys.executable, "-c", bare_program("steadytrain.check.child", f"watch_script({str(scratch)!r})")]
    handlers = {number: signal.signal(number, _exit_on) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    child = subprocess.Popen(command, stdout=2, start_new_session=True)
    try:
        return child.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # its loader workers too
        child.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _exit_on(signal_number: int, frame: object) -> None:
    sys.exit(128 + signal_number)


def _not_run(request: Request, error: str) -> Report:
    return Report(
        request.script, not_checked=[Unchecked(kind, "The script did not train.") for kind in KINDS], error=error
    )


def _fail(cause: str) -> int:
    print(f"error: {cause}", file=sys.stderr)
    return 2


def _fault_of_flags(request: Request, json_file: Path | None) -> str | None:
    if request.steps is not None and request.steps < 1:
        return f"--steps must be at least 1, not {request.steps}."
    if json_file and (json_file.is_dir() or not json_file.parent.is_dir()):
        return f"--json: {json_file} must name a file in a folder that exists."
    if json_file and json_file.suffix == ".py":
        return f"--json would overwrite {json_file}. Put the report's name after it, and then the script."
    return None
