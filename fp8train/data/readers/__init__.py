"""Readers of users' files and of Hub data sets."""
