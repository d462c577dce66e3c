"""What the commands do, as functions. Importing these modules does not load JAX."""
