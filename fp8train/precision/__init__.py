"""The `Linear` layer, its scaled matmul and the recipes."""
