"""New Python environments that have our dependencies, but not this checkout."""

import os
import site
import sysconfig
import venv
from pathlib import Path

from tests.support.training import run_command


class Environment:
    """Borrows the running environment's libraries, which are gigabytes.

    A folder that a .pth file names has its own .pth files ignored, and that leaves the editable install behind.
    """

    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
        self.folder, self.programs, self.packages = folder, Path(paths["scripts"]), Path(paths["purelib"])
        self.python = self.programs / "python"
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        assert "No module named 'steadytrain'" in self.run(self.python, "-c", "import steadytrain", expect=1)

    def run(self, *command, expect=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return run_command(command, expect=expect, cwd=self.folder, env=variables).stdout

    def install(self, source):
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        self.run(self.python, "-m", "pip", "install", "--ignore-installed", *offline, source)

    def spawn_workers(self):
        """Start processes as Windows and macOS do. Returns a file that appears once one has been started so."""
        witness = self.folder / "spawned"
        (self.packages / "spawn_workers.py").write_text(
            "import multiprocessing, pathlib, sys\n"
            "multiprocessing.set_start_method('spawn', force=True)\n"
            f"if '--multiprocessing-fork' in sys.orig_argv: pathlib.Path({str(witness)!r}).touch()\n"
        )
        (self.packages / "spawn_workers.pth").write_text("import spawn_workers")
        return witness
