"""Measure which data trains a better model: the models, their intervals, and the search for a recipe."""
