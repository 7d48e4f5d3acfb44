"""What a trainer loads: windows, streams, chat sets and shards."""
