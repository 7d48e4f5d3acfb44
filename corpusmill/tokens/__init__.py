"""Load any kind of tokenizer behind one class, and train the project's own."""
