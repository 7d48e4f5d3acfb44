"""The BPE code that both tokenizers share: the trainer of merges, and the guard around gigatoken."""
