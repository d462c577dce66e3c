"""Quantizes an export for serving, measures what that costs, and keeps harmful sites wide."""
