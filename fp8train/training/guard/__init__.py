"""The guard: it watches a run, finds out whether FP8 is to blame, and acts."""
