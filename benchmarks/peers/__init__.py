"""Scripts that do a stage's work with other tools. They run in their own environment, .venv-peers."""
