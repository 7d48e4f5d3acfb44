"""corpusmill: reproducible training data for small language models."""
