"""The work around an objective's steps: making its batches, and evaluating it."""
