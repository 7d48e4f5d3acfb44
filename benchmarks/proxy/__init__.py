"""Experiments that hold `compare` and `tune` to transformers trained for minutes."""
