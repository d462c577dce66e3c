"""Optimizers, as Optax transformations, and the schedules of the learning rate."""
