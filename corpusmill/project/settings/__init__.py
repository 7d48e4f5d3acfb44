"""The settings of params.yaml: a model for each section, and `params.load_params` to read them."""
