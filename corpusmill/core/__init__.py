"""Hold what every stage shares: errors, files, arrays, documents, snapshots and the parallel map."""
