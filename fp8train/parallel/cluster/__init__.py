"""The processes of a run: where each stands, how they agree, and how they end together."""
