"""Create an environment that has each library at the lower bound in pyproject.toml.

    python scripts/oldest_environment.py .venv/oldest

torch has gigabytes, so that of the running environment is linked in.
"""

import argparse
import subprocess
import sys
import sysconfig
import tomllib
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
BORROWED_PREFIXES = ("torch", "triton", "nvidia", "cuda")


def oldest_releases() -> list[str]:
    declared = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [line.replace(">=", "==") for line in declared if not line.startswith("torch>")]


def torch_folders() -> Iterator[Path]:
    for package in metadata.distributions():
        # diffusers imports torchao if it is there, and old releases expect an old one.
        if package.name.startswith(BORROWED_PREFIXES) and package.name != "torchao":
            tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
            yield from (Path(str(package.locate_file(top))) for top in tops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder, "platbase": folder}))
    for path in set(torch_folders()):
        (packages / path.name).symlink_to(path)
    install = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, "--editable", PROJECT, *oldest_releases(), *TEST_TOOLS], check=True)


if __name__ == "__main__":
    main()
