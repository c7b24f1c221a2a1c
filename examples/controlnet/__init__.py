"""ControlNet trainers."""
