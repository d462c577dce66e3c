"""The commands that study a step or a run folder: plan, verify, bench, compare and report."""
