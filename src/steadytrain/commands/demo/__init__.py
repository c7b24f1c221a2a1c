"""A whole fine-tuning run that fits a laptop, on a model and photographs that ship with the package."""
