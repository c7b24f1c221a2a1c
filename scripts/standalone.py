"""Write a training script as one file that needs no steadytrain, to copy into another project.

    python scripts/standalone.py examples/text_to_image/train_text_to_image_lora.py my_trainer.py

The file holds the definitions that the script uses, as they are written, and then the script. The script may be your
own edited copy. If a `steadytrain` folder lies beside it, the definitions come from there, as they would in a run.
"""

import argparse
import ast
import builtins
import symtable
import sys
import textwrap
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = "steadytrain"
IMPORT_GUARD = f"{PACKAGE}.core.import_guard"
SOURCE_ROOT = Path(__file__).resolve().parents[1] / "src"
IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
BUILT_IN = "used as Python's built-in"
RULE = "# " + "=" * 118
# No layout suits every line length, and no `noqa` comment every choice of rules, so the file brings its own settings.
NOTICE = """\
# This file holds the parts of steadytrain (Apache-2.0) that the trainer uses, and then the trainer itself.
# To change the method, go to the last section.
#
# Lines are 120 wide. Delete the next two to hand the file over to your own project's linter and formatter.
# ruff: noqa: BLE001, RUF009, RUF100, TRY004
# fmt: off"""


class FlattenError(Exception):
    """The script cannot be made into one file as it stands."""


class Import(NamedTuple):
    """`from module import name as alias`, or `import module as alias` if there is no name."""

    module: str
    name: str
    alias: str

    @property
    def binds(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]

    @property
    def target(self) -> str:
        """What the bound name stands for."""
        return f"{self.module}.{self.name}" if self.name else self.module if self.alias else self.binds

    @property
    def is_ours(self) -> bool:
        return self.module.partition(".")[0] == PACKAGE


def imports_in(nodes: Iterable[ast.AST]) -> list[Import]:
    return [
        Import("." * node.level + (node.module or ""), alias.name, alias.asname or "")
        if isinstance(node, ast.ImportFrom)
        else Import(alias.name, "", alias.asname or "")
        for node in nodes
        if isinstance(node, IMPORTS)
        for alias in node.names
    ]


def names_defined(node: ast.AST) -> Iterator[str]:
    """The names that a top-level statement binds, other than by importing."""
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from names_defined(child)


def names_used(statement: ast.stmt) -> set[str]:
    """The global names that a top-level statement reads, those in quoted annotations among them."""
    sources = [ast.unparse(statement)]
    for node in ast.walk(statement):
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            quoted = [part.value for part in ast.walk(annotation) if isinstance(part, ast.Constant)]
            sources += [text for text in quoted if isinstance(text, str) and text.isidentifier()]
    scopes = [symtable.symtable(source, "<statement>", "exec") for source in sources]
    for scope in scopes:
        scopes += scope.get_children()
    symbols = [symbol for scope in scopes for symbol in scope.get_symbols()]
    return {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}


class Module:
    """A source file, and the statements of it that the one file needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with tokenize.open(path) as file:
            self.lines = file.read().split("\n")
        self.tree = ast.parse("\n".join(self.lines), str(path))
        self.imports = imports_in(self.tree.body)
        self.definitions = {name: statement for statement in self.tree.body for name in names_defined(statement)}
        self.names = {*self.definitions, *(item.binds for item in self.imports)}
        self.needed: set[ast.stmt] = set()

    def require_plain_imports(self) -> None:
        for node in ast.walk(self.tree):
            for item in imports_in([node]):
                if item.is_ours and (node not in self.tree.body or item.alias or item.name in ("", "*")):
                    raise FlattenError(
                        f"{self.path} has `{ast.unparse(node)}`. Only the form `from {PACKAGE}.a.module import name` "
                        "can be followed, unindented and with no `as`."
                    )

    def rename(self, name: str, new: str) -> bool:
        """Give a global name another spelling in the needed statements, unless a local one could be mistaken for it."""
        using = [item for item in self.needed if name in names_used(item) or item is self.definitions.get(name)]
        nodes = [(item, node) for item in using for node in ast.walk(item)]
        found = [(item, node) for item, node in nodes if isinstance(node, ast.Name) and node.id == name]
        if any(isinstance(node, ast.arg) and node.arg == name for _, node in nodes) or any(
            isinstance(node.ctx, ast.Store) and isinstance(item, DEFINITIONS) for item, node in found
        ):
            return False
        for number, column in sorted(((node.lineno - 1, node.col_offset) for _, node in found), reverse=True):
            line = self.lines[number].encode()  # columns count bytes
            self.lines[number] = (line[:column] + line[column:].replace(name.encode(), new.encode(), 1)).decode()
        if isinstance(own := self.definitions.get(name), DEFINITIONS) and own in self.needed:
            self.lines[own.lineno - 1] = self.lines[own.lineno - 1].replace(f" {name}", f" {new}", 1)
        self.reparse()
        return True

    def reparse(self) -> None:
        places = [place for place, statement in enumerate(self.tree.body) if statement in self.needed]
        self.tree = ast.parse("\n".join(self.lines), str(self.path))
        self.definitions = {name: statement for statement in self.tree.body for name in names_defined(statement)}
        self.needed = {self.tree.body[place] for place in places}

    def passages(self) -> Iterator[tuple[ast.stmt, str]]:
        """Cut the text into one passage a statement, each with the comments and blank lines above it."""
        start = 0
        for statement, following in zip(self.tree.body, [*self.tree.body[1:], None], strict=True):
            end = statement.end_lineno or 0
            for number in range(end, following.lineno - 1 if following else len(self.lines)):
                if self.lines[number].lstrip().startswith("#") and (self.lines[number][0] != "#" or not following):
                    end = number + 1  # a comment that closes an indented block, or the file
            yield statement, "".join(line + "\n" for line in self.lines[start:end])
            start = end


class Flattener:
    """Follows names from a script into the package, and collects what they lead to."""

    def __init__(self, script: Path) -> None:
        self.root = script.parent if (script.parent / PACKAGE / "__init__.py").is_file() else SOURCE_ROOT
        self.script = Module(script)
        self.modules: dict[str, Module] = {}  # each after those that it imports
        self.imports: set[Import] = set()
        self.meanings: dict[str, str] = {}  # of the package's names
        self.script_meanings: dict[str, str] = {}
        self.aliases: dict[str, str] = {}  # old names that the script imports, and what they stand for now
        tables = self.root / PACKAGE / "compat" / "__init__.py"
        found: dict[str, Any] = Module(tables).definitions if tables.is_file() else {}
        self.moved: dict[str, Any] = ast.literal_eval(found["MOVED"].value) if found else {}
        self.renamed: dict[str, str] = ast.literal_eval(found["RENAMED"].value) if found else {}

        self.script.require_plain_imports()
        self.script.needed = set(self.script.tree.body)
        for name in self.script.definitions:
            self.claim(self.script, name, f"defined in {script}")
        for item in self.script.imports:
            self.follow_import(self.script, item)
        for statement in self.script.tree.body:
            self.follow_names(self.script, names_used(statement))
        for name, meaning in self.script_meanings.items():
            if self.meanings.get(name, meaning) != meaning and not self.give_way(name):
                raise name_clash(name, meaning, self.meanings[name])

    def load(self, name: str) -> Module:
        if name not in self.modules:
            module = Module(self.path_of(name))
            module.require_plain_imports()
            for item in module.imports:
                if item.is_ours:
                    self.load(self.relocated(item).module)
            self.modules[name] = module
        return self.modules[name]

    def path_of(self, module: str) -> Path:
        path = self.root.joinpath(*module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def relocated(self, item: Import) -> Import:
        """Follow an import by a path of release 0.1 to where its name is now."""
        row = self.moved.get(item.module.partition(".")[2], ())
        homes = [f"{PACKAGE}.{home}" for home in ([row] if isinstance(row, str) else row)]
        if not homes or (self.path_of(item.module).is_file() and item.name in Module(self.path_of(item.module)).names):
            return item
        names = (self.renamed.get(item.name, item.name), item.name)
        found = (Import(home, name, "") for name in names for home in homes if name in self.load(home).names)
        return next(found, Import(homes[0], item.name, ""))

    def follow_import(self, importer: Module, item: Import) -> None:
        if not item.is_ours:
            self.claim(importer, item.binds, f"imported as {item.target}")
            if importer is not self.script:
                self.imports.add(item)
            return
        written, item = item.name, self.relocated(item)
        if written != item.name:
            self.aliases[written] = item.name
        source = self.load(item.module)
        if item.name not in source.names:
            raise FlattenError(f"{importer.path} imports {item.name}, which {source.path} does not define.")
        self.follow_names(source, [item.name])

    def follow_names(self, module: Module, names: Iterable[str]) -> None:
        for name in sorted(names):
            imports = [item for item in module.imports if item.binds == name]
            for item in imports:
                self.follow_import(module, item)
            if (statement := module.definitions.get(name)) and statement not in module.needed:
                module.needed.add(statement)
                for defined in names_defined(statement):
                    self.claim(module, defined, f"defined in {module.path}")
                self.follow_names(module, names_used(statement))
            elif not statement and not imports and hasattr(builtins, name):
                self.claim(module, name, BUILT_IN)

    def claim(self, module: Module, name: str, meaning: str) -> None:
        meanings = self.script_meanings if module is self.script else self.meanings
        if meanings.setdefault(name, meaning) != meaning:
            raise name_clash(name, meanings[name], meaning)

    def give_way(self, name: str) -> bool:
        """Leave a name to the script, which cannot know what later releases will call their parts."""
        imported = any(item.is_ours and item.binds == name for item in self.script.imports)
        foreign = {item for item in self.imports if item.binds == name}
        if imported or self.meanings[name] == BUILT_IN or any("." in item.module and not item.name for item in foreign):
            return False
        new = f"{PACKAGE}_{name}"
        self.imports = self.imports - foreign | {item._replace(alias=new) for item in foreign}
        self.aliases = {old: new if now == name else now for old, now in self.aliases.items()}
        return all(module.rename(name, new) for module in self.modules.values() if name in module.names)

    def text(self) -> str:
        opening, imports, body = split_script(self.script)
        imports = (self.imports | imports) - set(imports_in(ast.parse(opening).body))
        sections = []
        for name in sorted(self.modules, key=lambda name: not name.startswith(f"{PACKAGE}.core.")):
            if (module := self.modules[name]).needed:
                sections.append(section(name, ast.get_docstring(module.tree) or "", needed_text(module)))
        if self.aliases:
            sections.append(section("Names of release 0.1", "", "\n".join(map(" = ".join, self.aliases.items()))))
        sections.append(section("The trainer", "", body))
        return "\n\n".join([opening, NOTICE, *self.head(imports), "\n\n\n".join(sections)]).lstrip() + "\n"

    def head(self, imports: set[Import]) -> list[str]:
        """Write the imports. The guard that the package installs when it is imported goes before the libraries'."""
        if not self.path_of(IMPORT_GUARD).is_file():
            return [import_block(imports)]
        guard = Module(self.path_of(IMPORT_GUARD))
        guard.needed = set(guard.definitions.values())
        (finder,) = guard.definitions
        early = {item for item in imports if item.module.partition(".")[0] in sys.stdlib_module_names}
        code = textwrap.indent(f"{needed_text(guard).strip()}\n\nsys.meta_path.insert(0, {finder})", "    ")
        return [
            import_block(early | set(guard.imports)),
            f'if "bitsandbytes" not in sys.modules:\n\n{code}\n',
            import_block(imports - early),
        ]


def name_clash(name: str, first: str, second: str) -> FlattenError:
    return FlattenError(
        f"the name `{name}` is both {first} and {second}. In one file it can mean only one thing: rename yours."
    )


def split_script(script: Module) -> tuple[str, set[Import], str]:
    """Return the script's opening, the imports to merge with the package's, and the rest.

    Code above the first import of ours stays on top: it may set variables that torch reads when it is imported.
    Other imports that follow code stay where they are, for the same reason.
    """
    statements = script.tree.body
    ours = [statement for statement in statements if any(item.is_ours for item in imports_in([statement]))]
    if not ours:
        raise FlattenError(f"{script.path} imports nothing from {PACKAGE}, so it stands alone already.")
    start = end = statements.index(ours[0])
    while start > 0 and isinstance(statements[start - 1], IMPORTS):
        start -= 1
    while end < len(statements) and isinstance(statements[end], IMPORTS):
        end += 1
    moved = {*statements[start:end], *ours}
    staying = {line for statement in set(statements) - moved for line in (statement.lineno, statement.end_lineno)}
    if shared := staying & {line for statement in moved for line in (statement.lineno, statement.end_lineno)}:
        raise FlattenError(f"{script.path}, line {shared.pop()}: give the import a line of its own.")

    opening = body = ""
    for place, (statement, passage) in enumerate(script.passages()):
        if statement in moved:
            passage = "".join(line[line.index("#") :] + "\n" for line in passage.splitlines() if "#" in line)
        if place < start or (place == 0 and statement in moved):
            opening += passage
        else:
            body += passage
    return opening.strip(), {item for item in imports_in(moved) if not item.is_ours}, body


def needed_text(module: Module) -> str:
    text, previous = "", None
    for statement, passage in module.passages():
        if statement in module.needed:
            spaced = isinstance(statement, DEFINITIONS) or isinstance(previous, DEFINITIONS)
            text += "\n" * (2 if spaced else passage.startswith("\n")) + passage.lstrip("\n")
            previous = statement
    return text


def section(title: str, summary: str, code: str) -> str:
    if any(len(f"# {line}") > len(RULE) for line in summary.splitlines()):
        summary = "\n\n".join(textwrap.fill(paragraph, len(RULE) - 2) for paragraph in summary.split("\n\n"))
    heading = [RULE, *(f"# {line}".rstrip() for line in [title, *summary.splitlines()]), RULE]
    return "\n".join(heading) + "\n\n\n" + code.strip()


def import_block(imports: Iterable[Import]) -> str:
    """Write imports merged and in isort's order."""
    names = defaultdict(list)
    for item in imports:
        spelled = f" as {item.alias}" if item.alias else ""
        names[bool(item.name), item.module, spelled and item.name + spelled].append(item.name + spelled)
    groups = defaultdict(list)
    for is_from, module, renamed in sorted(names, key=lambda key: (key[0], key[1].lower(), key[2])):
        members = sorted(names[is_from, module, renamed], key=lambda n: (not n.isupper(), n[:1].islower(), n.lower()))
        line = f"from {module} import {', '.join(members)}" if is_from else f"import {module}{renamed}"
        if len(line) > 88:  # the trailing comma keeps this form at any line length
            line = f"from {module} import (\n" + "".join(f"    {member},\n" for member in members) + ")"
        groups[module != "__future__", module.partition(".")[0] not in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(groups[key]) for key in sorted(groups))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path, help="a script under examples/, or an edited copy of one")
    parser.add_argument("destination", type=Path, help="the file to write")
    options = parser.parse_args(arguments)
    try:
        if options.destination.exists() and options.destination.samefile(options.script):
            raise FlattenError(f"{options.destination} is the script itself. Name another destination.")
        text = Flattener(options.script).text()
        options.destination.parent.mkdir(parents=True, exist_ok=True)
        options.destination.write_text(text, encoding="utf-8")
    except (FlattenError, OSError, SyntaxError, UnicodeDecodeError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Wrote {options.destination} ({len(text.splitlines()):,} lines)")


if __name__ == "__main__":
    main()
