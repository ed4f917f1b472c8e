"""Fits the engine model to a live worker."""
