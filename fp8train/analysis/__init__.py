"""Compiling for a GPU without one, and reading the result."""
