"""Ranks the ways to run a config on GPUs that are not at hand."""
