"""The process in which the script runs."""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

from steadytrain.check.command import REQUEST_FILE
from steadytrain.check.report import Request, describe_error
from steadytrain.isolation.bare_package import give_up_name
from steadytrain.isolation.caches import download_caches
from steadytrain.isolation.process import isolate


def watch_script(folder: str) -> None:
    scratch = Path(folder)
    request = Request(*json.loads((scratch / REQUEST_FILE).read_text()))
    script = Path(request.script).absolute()
    if request.mixed_precision:
        os.environ["ACCELERATE_MIXED_PRECISION"] = request.mixed_precision  # as `accelerate launch` passes it
    used = [request.script, *(word.rpartition("=")[2] for word in request.arguments)]
    imports = isolate(folder, download_caches(used))

    # torch starts threads, and only those that start after the isolation are bound by it.
    from steadytrain.check.cpu_fp16 import NO_FP16, can_run_fp16
    from steadytrain.check.session import Session

    session = Session(request, script, scratch, imports)
    give_up_name()
    sys.argv = [request.script, *request.arguments]
    sys.path.insert(0, str(script.resolve().parent))
    if request.mixed_precision == "fp16" and not can_run_fp16():
        session.end(NO_FP16)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        said = f"code {ending.code}; its own message is above" if isinstance(ending.code, int) else repr(ending.code)
        session.end(f"The script exited with {said}." if ending.code else None)
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != str(script):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        session.end(f"The script failed with {describe_error(error)}")
    session.end(None)
