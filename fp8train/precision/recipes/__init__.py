"""One module per recipe. Each names its class `RECIPE`; a YAML file names the module."""
