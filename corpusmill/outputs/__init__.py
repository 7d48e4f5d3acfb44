"""Readers of what a project has built, shared by the audits, the loaders, evaluation and the API."""
