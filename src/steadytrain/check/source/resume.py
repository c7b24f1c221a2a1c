"""A resume that works out its epoch, and then starts that epoch from its first batch."""

from __future__ import annotations

import ast
from typing import Iterator

from steadytrain.check.source.script import Node, Script, Suspicion, called, calls, dotted, mentions, walk

# The script keeps its place in the data, or draws with replacement and has none.
HAS_OWN_WAY = "^(skip_first_batches|islice|use_stateful_dataloader|StatefulDataLoader|ResampledShards|resampled)$"
RECIPE = """\
Give each epoch an order that can be repeated, and skip the batches that were done. This changes the order of
a seeded run, so it is left to you. With order = torch.Generator(), and generator=order in the DataLoader:
order.manual_seed(seed + epoch)
done = (global_step - epoch * steps_per_epoch) * gradient_accumulation_steps
for step, batch in enumerate(accelerator.skip_first_batches(dataloader, done), done):"""


def restarted_epochs(script: Script) -> Iterator[Suspicion]:
    if not calls(script.calls, "load_state|load") or mentions(HAS_OWN_WAY, script.nodes):
        return
    for batches in dict.fromkeys(loop for call in calls(script.calls, "backward") for loop in script.loops(call)[:1]):
        epochs: Node = next(iter(script.loops(batches)), None)
        if not (isinstance(batches, ast.For) and called(getattr(epochs, "iter", None)) == "range"):
            continue
        first = epochs.iter.args[0]
        divisions = [value for value in [first, *script.values(first)] if _is_division(value)]
        saves_within = mentions("^(save_state|save_checkpoint|state_dict)$", walk(batches))
        if (
            divisions
            and len(epochs.iter.args) > 1
            and saves_within
            and not _may_skip(script, divisions[0], epochs, batches)
        ):
            yield Suspicion(
                "resume_repeats_samples",
                divisions[0],
                f"A resume starts its epoch again: the loop in line {batches.lineno} skips no batches.",
                "After a resume in mid-epoch, some samples are seen twice, and the run differs from an unbroken one.",
                RECIPE,
            )


def _is_division(node: Node) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)


def _may_skip(script: Script, division: Node, epochs: Node, batches: Node) -> bool:
    """Any sign that the loop, or its loader, knows how far the run has come."""
    progress = {dotted(division.left), dotted(epochs.iter.args[0])} - {""}

    def knows(*roots: Node) -> bool:
        return any(dotted(node) in progress for node in script.origins(*roots))

    nodes = [node for node in script.beside(epochs) if isinstance(node, (ast.Call, ast.Assign))]
    backward = calls(walk(batches), "backward")[0]
    skips = [node for node in walk(batches) if isinstance(node, ast.Continue) and node.lineno < backward.lineno]
    tests = [branch.test for node in (*skips, backward) for branch, _ in script.conditions(node)]
    loader = batches.iter
    while called(loader) in ("enumerate", "tqdm", "iter") and loader.args:
        loader = loader.args[0]
    # Such as sampler.set_start(step), loader.load_state_dict(state) and register_for_checkpointing(sampler).
    setup = [walk(node) for node in nodes if division.lineno < node.lineno < batches.lineno]
    told = [item for item in setup if mentions("(?i)sampler|loader|dataset", item) and not calls(item, "info|print")]
    return (
        knows(loader, *tests)
        or any(knows(item[0]) for item in told if not calls(item, "set_epoch|len"))
        or any(calls(item, "load_state_dict|next") for item in told)
        or mentions("(?i)sampler|loader|dataset", walk(*calls(script.calls, "register_for_checkpointing")))
    )
