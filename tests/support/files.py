"""Tell whether anything in a folder has changed."""


def snapshot(folder):
    """Each entry's content, time and permissions."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {
        str(path.relative_to(folder)): (content(path), path.lstat().st_mtime_ns, path.lstat().st_mode)
        for path in folder.rglob("*")
    }
