"""One module for each recipe, named as `precision.recipe` names it."""
