"""Learn and run BPE merges, for the byte-level tokenizer and the vocab bundle alike."""
