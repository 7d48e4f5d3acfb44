"""Build and open what a trainer loads: windows, streams, chat sets and shards."""
