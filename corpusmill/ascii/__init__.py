"""Build and load the ASCII vocab bundle: folding, letter merges, priors and files."""
