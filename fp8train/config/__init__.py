"""Hydra composes the config; frozen dataclasses hold and validate it."""
