"""DreamBooth trainers."""
