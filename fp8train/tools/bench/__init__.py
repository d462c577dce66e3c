"""Times recipes side by side: the whole step, or one dense layer."""
