"""Corrected, drop-in fine-tuning scripts for Stable Diffusion, SD3 and Parler-TTS."""

import sys

from steadytrain.core.import_guard import WithoutHubKernel, hush_torchao

__version__ = "0.3.0"

sys.meta_path.insert(0, WithoutHubKernel)
hush_torchao()
