"""The commands of `steadytrain`, one module or folder each."""
