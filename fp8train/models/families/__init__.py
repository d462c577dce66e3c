"""One module for each family of models, named as `model.family` names it."""
