"""Decoding: the KV cache, the slot engine, and sampling."""
