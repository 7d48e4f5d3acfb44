"""Tokenizers: load any kind behind one class, and train the project's own."""
