"""Old checkpoints that are deleted before the new one is written."""

from __future__ import annotations

import ast
from typing import Iterator

from steadytrain.check.source.script import (
    LOOPS,
    Edit,
    Node,
    Script,
    Suspicion,
    called,
    calls,
    dotted,
    mentions,
    names,
    receiver,
    stored,
    walk,
)

HIDE_NEW = """\
# The new checkpoint is written by now, and is not among those counted.
{listed} = [entry for entry in {listed} if entry != os.path.basename({path})]"""


def early_pruning(script: Script) -> Iterator[Suspicion]:
    deletions = [call for call in calls(script.calls, "rmtree|remove|unlink") if _prunes(script, call)]
    helpers = {item.name for item in script.functions if set(deletions) & set(walk(item)) and not _saves(item)}
    for deletion in deletions + [call for call in script.calls if called(call) in helpers]:
        around = (item for item in script.ancestors(deletion) if item not in script.functions)
        for statement in (item for item in around if isinstance(item, ast.stmt)):
            block, loops = script.block(statement), script.loops(statement)
            following = block[block.index(statement) + 1 :]
            if saves := _saves(*following):
                is_first = all(save.lineno > deletion.lineno for save in _saves(*loops[:1] or block))
                if is_first and script.loops(saves[0]) == loops:
                    yield Suspicion(
                        "prunes_before_saving",
                        deletion,
                        f"Old checkpoints are deleted before line {saves[0].lineno} writes the new one.",
                        "A kill or a full disk in between costs a checkpoint, and with a limit of 1 the only one.",
                        "Save first, and then delete the oldest of the other checkpoints.",
                        _save_first(script, statement, following, saves[0]),
                    )
                break
            if script.parent[statement] in loops and calls(walk(*block), "backward"):
                break  # what follows the training loop is not this checkpoint


def _saves(*roots: Node) -> list[Node]:
    found = calls(walk(*roots), "save_state|save_checkpoint|save_pretrained|save")
    return [call for call in found if called(call) != "save" or receiver(call) in ("torch", "accelerator")]


def _prunes(script: Script, deletion: Node) -> bool:
    """It deletes from a sorted list of checkpoints, and so neither a temporary folder nor all of them."""
    origins = script.origins(deletion)
    if not (calls(origins, "listdir|glob|iterdir|scandir") and mentions("(?i)checkpoint|ckpt", origins)):
        return False
    is_sorted = calls(origins, "sorted") or calls(script.beside(deletion), "sort")
    return bool(is_sorted) and any(isinstance(node, ast.Subscript) for node in origins)


def _save_first(script: Script, pruning: Node, following: list[Node], save: Node) -> list[Edit]:
    """Move the saving up, and hide its folder from the pruning, which then counts and chooses as it did before."""
    listings = [call for call in calls(walk(pruning), "listdir") if dotted(call.func) == "os.listdir" and call.args]
    if len(listings) != 1 or called(save) != "save_state" or not save.args:
        return []
    listing, path = script.statement(listings[0]), dotted(save.args[0])
    paths = script.values(save.args[0]) if path else save.args[:1]
    if not (isinstance(listing, ast.Assign) and len(paths) == 1 and _is_inside(script, paths[0], listings[0].args[0])):
        return []
    writing = [item for item in following if called(getattr(item, "value", None)) not in ("info", "print")]
    last = max((following.index(item) for item in writing if path in names(item) or save in walk(item)), default=-1)
    saving = following[: last + 1]
    by_pruning, by_saving = stored(walk(pruning)), stored(walk(*saving))
    if (
        by_pruning & (names(*saving) - by_saving)
        or by_saving & (names(pruning) - by_pruning)
        or path in by_pruning
        or any(isinstance(node, (ast.Break, ast.Continue, ast.Return, ast.Raise)) for node in walk(pruning, *saving))
        or script.statement(save) not in saving
        or not all(map(script.stands_alone, (pruning, listing, *saving)))
        or isinstance(pruning, LOOPS)
        or not _lists_names(listing.value, listings[0])
    ):
        return []

    top = pruning.lineno
    while script.lines[top - 2].startswith(f"{script.indent(pruning)}#"):
        top -= 1
    moved = script.lines[pruning.end_lineno : saving[-1].end_lineno]
    while not moved[0].strip():  # the blank lines between the two stay between them
        moved.append(moved.pop(0))
    listed = dotted(listing.targets[0])
    return [
        script.replace_lines(top, top - 1, "".join(moved)),
        script.insert_after(listing, HIDE_NEW.format(listed=listed, path=script.text(save.args[0]))),
        script.replace_lines(pruning.end_lineno + 1, saving[-1].end_lineno, ""),
    ]


def _is_inside(script: Script, path: Node, folder: Node) -> bool:
    """Whether the path is `os.path.join(folder, name)` or `Path(folder) / name`."""
    if isinstance(getattr(path, "op", None), ast.Div):
        parts = [*(path.left.args if called(path.left) == "Path" else [path.left]), path.right]
    else:
        parts = path.args if called(path) == "join" else []
    return len(parts) == 2 and script.text(parts[0]) == script.text(folder) and not mentions("/", walk(parts[1]))


def _lists_names(value: Node, listing: Node) -> bool:
    """Whether the value is the listing itself, sorted or filtered, and not paths or numbers made from it."""
    if called(value) in ("sorted", "list"):
        return _lists_names(value.args[0], listing)
    if isinstance(value, (ast.ListComp, ast.GeneratorExp)):
        loop = value.generators[0]
        return dotted(value.elt) == dotted(loop.target) and _lists_names(loop.iter, listing)
    return value is listing
