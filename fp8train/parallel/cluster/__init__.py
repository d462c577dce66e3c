"""Lets the processes of a run find each other, exchange values, and end together."""
