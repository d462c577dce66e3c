"""Data that is examples, and not a stream of text: preference pairs, and prompts."""
