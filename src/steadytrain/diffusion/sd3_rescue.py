"""Recognise SD3 checkpoints whose text encoders were saved wrongly or not at all, and continue from what is left.

diffusers 0.30 told the two CLIP encoders apart by class, which they share: it wrote encoder 2 over encoder 1, under
`text_encoder.*`. Later releases tell them apart by width, and leave out both at any but the published widths.
"""

import dataclasses

from steadytrain.core.checkpoints.format import OPTIMIZER_FILE
from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters
from steadytrain.core.lora.format import AdapterFile

CLIP_ROLES = ("text_encoder", "text_encoder_2")


def has_misplaced_encoder(adapter: AdapterFile) -> bool:
    """The bug struck only checkpoints. Elsewhere, an adapter may well be for the first encoder alone."""
    return adapter.roles == ["text_encoder", "transformer"] and adapter.path.with_name(OPTIMIZER_FILE).exists()


def rescue_text_encoders(run: Run, adapters: Adapters, train_text_encoder: bool, recover: bool) -> None:
    """Refuse such a checkpoint with an account of it, or with `recover` repair the copy in memory."""
    saved = adapters.start
    misplaced = saved is not None and has_misplaced_encoder(saved)
    lacks_both = run.resumed and train_text_encoder and saved and not set(CLIP_ROLES) & set(saved.roles)
    if not (saved and (misplaced or lacks_both)):
        if recover:
            say("--recover_checkpoint has no effect: there is no damaged checkpoint to resume from.")
        return

    checkpoint, layers = saved.path.parent, len(saved.layers("transformer"))
    if misplaced:
        account = (
            f"{checkpoint} was damaged by a bug in the script that wrote it (diffusers#8955).\n"
            f"It holds the transformer's adapter ({layers} layers), text encoder 2's adapter filed under encoder 1's "
            "name, and the optimizer's state.\nText encoder 1's adapter was overwritten and is lost."
        )
    else:
        account = (
            f"{checkpoint} holds the transformer's adapter ({layers} layers) and none for the text encoders.\n"
            "If they were being trained, what they had learned is lost."
        )
    fresh = "text encoder 1 starts" if misplaced else "both text encoders start"
    if not (recover and train_text_encoder):
        flags = "--recover_checkpoint" + ("" if train_text_encoder else " and --train_text_encoder")
        raise InputError(f"{account}\nWith {flags}, the run continues from all that survives, and {fresh} afresh.")

    say(f"{account}\nContinuing from all that survives; {fresh} afresh. The checkpoint is not changed or pruned.")
    adapters.fresh_roles = CLIP_ROLES[:1] if misplaced else CLIP_ROLES
    adapters.start = _moved_to_second_encoder(saved)
    if run.checkpoints.continues_this_folder:
        run.checkpoints.protected.append(checkpoint.name)


def _moved_to_second_encoder(adapter: AdapterFile) -> AdapterFile:
    def moved(key: str) -> str:
        return key.replace("text_encoder.", "text_encoder_2.", 1)

    return dataclasses.replace(
        adapter,
        tensors={moved(key): tensor for key, tensor in adapter.tensors.items()},
        alphas={moved(layer): alpha for layer, alpha in adapter.alphas.items()},
    )
