"""Scalify: each tensor as data times a scale, with the scales derived from the operations."""
