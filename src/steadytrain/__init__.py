"""Corrected, drop-in fine-tuning scripts for Stable Diffusion, SD3 and Parler-TTS."""
