"""Mix sources by shares of tokens, and set the held-out documents aside."""
