"""Hugging Face datasets: resolve one to its files, and read only the bytes that the budget needs."""
