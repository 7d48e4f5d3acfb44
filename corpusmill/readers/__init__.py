"""Turn a user's files into documents. `source.py` shows the whole way, and `formats/` has the parsers."""
