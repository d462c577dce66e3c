"""One module for each tracker, named as the config names it."""
