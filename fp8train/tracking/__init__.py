"""Where a run's numbers go: the `Tracker` protocol, and the trackers that ship."""
