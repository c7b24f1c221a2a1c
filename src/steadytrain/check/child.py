"""The process in which the script runs: `python -m steadytrain.check.child SCRATCH`."""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

from steadytrain.check.command import REQUEST_FILE
from steadytrain.check.report import Request, describe_error
from steadytrain.isolation.process import download_caches, isolate


def watch_script(scratch: Path) -> None:
    request = Request(*json.loads((scratch / REQUEST_FILE).read_text()))
    script = Path(request.script).absolute()
    if request.mixed_precision:
        os.environ["ACCELERATE_MIXED_PRECISION"] = request.mixed_precision  # as `accelerate launch` passes it
    imports = isolate(str(scratch), download_caches())

    # torch starts threads, and only those that start after the isolation are bound by it.
    from steadytrain.check.session import Session

    session = Session(request, script, scratch, imports)
    sys.argv = [request.script, *request.arguments]
    sys.path.insert(0, str(script.resolve().parent))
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


if __name__ == "__main__":
    watch_script(Path(sys.argv[1]))
