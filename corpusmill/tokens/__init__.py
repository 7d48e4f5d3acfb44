"""One interface to every kind of tokenizer, and byte-level BPE training."""
