"""What every stage shares: errors, files, counts, seeded order, snapshots and the parallel map."""
