"""Paired runs of a recipe and a baseline, and a verdict on the gap between them."""
