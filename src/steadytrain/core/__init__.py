"""What every trainer shares: options, precision, randomness, checkpoints, guards and tracking."""
