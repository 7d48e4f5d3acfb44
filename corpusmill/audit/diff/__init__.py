"""What changed in the data between two revisions. `compare.py` puts the parts together."""
