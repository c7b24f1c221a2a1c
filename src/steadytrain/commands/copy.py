"""`steadytrain copy`: write a script beside the modules that it imports, to be edited in another project."""

import ast
import importlib.metadata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from steadytrain import __version__
from steadytrain.commands.train import shipped_scripts
from steadytrain.core.errors import InputError

PACKAGE_FOLDER = Path(__file__).parents[1]


def add_copy(commands: Any) -> None:
    parser = commands.add_parser("copy", help="write a trainer and the modules that it needs to a folder, to edit them")
    parser.add_argument("script", help="a trainer's name, such as train_controlnet, or a script of your own")
    parser.add_argument("folder", type=Path, help="where to write; no file in it is replaced")
    parser.set_defaults(run=lambda options: copy_script(options.script, options.folder))


def copy_script(script: str, folder: Path) -> None:
    """No file is ever replaced, so a second script may join the first in a folder that has been edited."""
    source = _find_script(script)
    modules = {Path("steadytrain", path.relative_to(PACKAGE_FOLDER)): path for path in _modules_behind(source)}
    wanted = {name: path.read_bytes() for name, path in ({Path(source.name): source} | modules).items()}
    try:
        present = {name: (folder / name).read_bytes() for name in wanted if (folder / name).exists()}
        edited = sorted(name for name, content in present.items() if content != wanted[name])
        if Path(source.name) in edited:
            raise InputError(f"{folder / source.name} exists, and differs. Rename it, or name another folder.")
        if f'"{__version__}"'.encode() not in present.get(Path("steadytrain/__init__.py"), f'"{__version__}"'.encode()):
            raise InputError(f"{folder / 'steadytrain'} is of another release than {__version__}. Name another folder.")
        for name in wanted.keys() - present.keys():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(wanted[name])
        _write_notices(folder / "steadytrain", [source, *modules.values()])
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    print(
        f"Wrote {folder / source.name}, which is yours to edit, and {len(modules)} modules in {folder / 'steadytrain'}."
    )
    for name in edited:
        print(f"Kept your {folder / name}.")


def _find_script(script: str) -> Path:
    if Path(script).is_file():
        return Path(script)
    shipped = shipped_scripts()
    if Path(script).stem not in shipped:
        raise InputError(f"There is no script {script}. Name a file, or one of: {', '.join(sorted(shipped))}.")
    return shipped[Path(script).stem]


def _modules_behind(script: Path) -> set[Path]:
    found, waiting = set[Path](), [script]
    while waiting:
        new = {path for name in _imported_by(waiting.pop()) for path in _files_of(name)} - found
        found |= new
        waiting += new
    if not found:
        raise InputError(f"{script} imports nothing from steadytrain, so it stands alone already.")
    return found


def _imported_by(path: Path) -> Iterator[str]:
    """Give dotted names. What is imported from a folder may be a module too."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (start + alias.name for alias in node.names)


def _files_of(name: str) -> Iterator[Path]:
    """List our modules on the way to a dotted name."""
    package, *parts = name.split(".")
    for depth in range(len(parts) + 1) if package == "steadytrain" else ():
        place = PACKAGE_FOLDER.joinpath(*parts[:depth])
        yield from filter(Path.is_file, (place / "__init__.py", place.with_name(f"{place.name}.py")))


def _requirements(package: importlib.metadata.Distribution, copied: Collection[Path]) -> list[str]:
    """Leave out the libraries that only the rest of the package imports.

    One that none of our modules names, such as TensorBoard, is there because another library imports it for us.
    """
    providers = importlib.metadata.packages_distributions()

    def libraries(paths: Iterable[Path]) -> set[str]:
        modules = {name.partition(".")[0] for path in paths for name in _imported_by(path)}
        return {canonicalize_name(library) for module in modules for library in providers.get(module, ())}

    unused = libraries(PACKAGE_FOLDER.rglob("*.py")) - libraries(copied)
    required = (Requirement(line) for line in package.requires or () if "extra ==" not in line)
    return [str(item) for item in required if canonicalize_name(item.name) not in unused]


def _write_notices(folder: Path, copied: Collection[Path]) -> None:
    """Add the licence, and the libraries that an earlier copy in this folder did not need."""
    try:
        package = importlib.metadata.distribution("steadytrain")
    except importlib.metadata.PackageNotFoundError:  # this is a copy itself
        return
    if not (folder / "LICENSE").exists():
        (folder / "LICENSE").write_text(package.read_text("licenses/LICENSE") or "", encoding="utf-8")
    with (folder / "requirements.txt").open("a+", encoding="utf-8") as file:
        file.seek(0)
        listed = file.read()
        missing = [f"{line}\n" for line in _requirements(package, copied) if line not in listed]
        file.write("\n" * (bool(listed) and not listed.endswith("\n")) + "".join(missing))
