"""What `corpusmill show` prints: excerpts of the data, each with its origin."""
