"""One module for each mixer, named as `model.mixers` names it."""
