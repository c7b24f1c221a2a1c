"""`steadytrain check`: run any training script for a few steps, and report its faults."""
