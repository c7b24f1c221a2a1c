"""What the image trainers share: data, encoders, objectives, samples and export."""
