"""Mix sources by their shares of tokens: count them, plan the mix, and write it."""
