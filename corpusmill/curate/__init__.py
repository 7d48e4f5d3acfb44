"""Cleaning a snapshot: duplicates, decontamination and filters."""
