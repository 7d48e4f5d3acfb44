"""Look at a built project with `show`, `diff` and the report."""
