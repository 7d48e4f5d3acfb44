"""Ways to look at a built project: `show`, `diff` and the report."""
