"""The Hugging Face Hub: one client, and what datasets and models both need of it."""
