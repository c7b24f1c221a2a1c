"""Tell whether anything in a folder has changed."""

import ast


def snapshot(folder):
    """Each entry's content, time and permissions."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {
        str(path.relative_to(folder)): (content(path), path.lstat().st_mtime_ns, path.lstat().st_mode)
        for path in folder.rglob("*")
    }


def imported_modules(path, late=True):
    """What a source file imports; with `late`, inside its functions too."""
    tree = ast.parse(path.read_bytes())
    nodes = list(ast.walk(tree)) if late else tree.body
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {"." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)}
