"""Defines an entry of a packed row: a token's id, with three flags in the bits above it.

A packed batch is thus one int32 array like any other, and a row with no flags is one document.
"""

FIRST = 1 << 30  # It starts a document: nothing before it is attended to.
UNSCORED = 1 << 29  # No loss is taken on predicting it.
EMPTY = 1 << 28  # It is no token at all.
ID = EMPTY - 1

PADDING = FIRST | UNSCORED | EMPTY
