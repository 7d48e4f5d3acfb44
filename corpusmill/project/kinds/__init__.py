"""One module for each kind of source and artifact: its settings, and what its stages read and write."""
