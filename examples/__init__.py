"""The training scripts, importable as `steadytrain.examples`."""
