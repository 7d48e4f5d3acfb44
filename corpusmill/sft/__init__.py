"""The stored form of a chat set, which trainers open with `corpusmill.sft.store.open_split`."""
