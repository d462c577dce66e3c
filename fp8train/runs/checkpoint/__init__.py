"""Checkpoints: their items, their checksums, and the folder that holds them."""
