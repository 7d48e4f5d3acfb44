"""Token corpora: windows, streams and trainer shards."""
