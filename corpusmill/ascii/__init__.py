"""The ASCII vocab bundle: folding, letter BPE, priors and files."""
