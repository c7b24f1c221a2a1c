"""The commands for what an image run has saved: `sample` and `export`."""
