"""For a GPU's owner: trains, checks and times on the card, and prints a table for the docs.

The most important parts come first. Each has a process of its own and a time limit, and prints its
rows as it goes. The report exits 1 if a part fails, or a row says WRONG.
"""
