"""A project on disk: its params.yaml and the layout of data/ and metrics/."""
