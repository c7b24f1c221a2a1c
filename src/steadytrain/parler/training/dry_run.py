"""What `--dry_run` leaves to listen to."""

import itertools
import json
from pathlib import Path

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.files import remove_tree, write_atomically
from steadytrain.core.loop.run import Run
from steadytrain.parler.data.audio import Recording
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.delay_pattern import undelay_codes

CLIPS_IN_A_DRY_RUN = 8


def write_dry_run_clips(run: Run, assets: ParlerAssets) -> None:
    """Turn the run's first clips back into sound and text, from the very codes and tokens that the model would get."""
    samples = run.progress.plan.samples
    assert isinstance(samples, SpeechSamples)
    if not run.ranks.is_main:
        return
    count = min(CLIPS_IN_A_DRY_RUN, len(samples))
    indices = [draw.sample for draw in itertools.islice(run.upcoming_draws(), count)] or range(count)
    folder, lines = Path(run.options.output_dir, "samples", "dry-run"), []
    files: dict[str, bytes] = {}
    description_tokenizer, prompt_tokenizer = assets.tokenizers.both()
    for place, index in enumerate(indices):
        labels = samples.clips.labels(index).T
        codes = undelay_codes(labels, frames=labels.shape[1] - samples.codebooks)
        row = {
            "file_name": f"{place:04}.wav",
            "prompt": prompt_tokenizer.decode(samples.clips.tokens("prompt_input_ids", index)),
            "description": description_tokenizer.decode(samples.clips.tokens("input_ids", index)),
            "clip": samples.name(index),
        }
        audio = assets.codec.decode(codes.to(run.device)).cpu().numpy()
        files[row["file_name"]] = Recording(audio, assets.codec.sampling_rate).as_wav()
        lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    try:
        remove_tree(folder)
        folder.mkdir(parents=True)
        for name, data in (files | {"metadata.jsonl": "".join(lines).encode()}).items():
            write_atomically(folder / name, data, durable=False)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Make room, or change --output_dir.") from error
    say(f"Dry run: nothing was trained. {folder} has the first clips as the model would get them.")
