"""One module for each optimizer, named as `optimizer.name` names it."""
