"""The token cache: a source's tokens, written once by many workers, and read by position."""
