"""What ships with the demo. `scripts/make_demo_model.py` makes it, and `assets/README.md` gives the credit."""

from pathlib import Path

DEMO_ASSETS = Path(__file__).parent / "assets"
DEMO_BASE_MODEL = DEMO_ASSETS / "base_model"
DEMO_TRAINING_PHOTOS = DEMO_ASSETS / "train"
DEMO_HELD_OUT_PHOTOS = DEMO_ASSETS / "held_out"
DEMO_PROMPT = "a photo of trousers"
