"""Trainers for speech models."""
