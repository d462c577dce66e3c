"""The run folder: its lock, its config, its checkpoints, and their formats."""
