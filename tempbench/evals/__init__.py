"""The evaluation suites, one to a file: a dictionary and activations in, scores out."""
