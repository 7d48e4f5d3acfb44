"""Score a token artifact by how well a tiny transformer, trained on it, predicts other text."""
