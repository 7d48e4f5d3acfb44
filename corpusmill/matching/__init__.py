"""Text matching, and every rule that decides whether scored text leaks into training."""
