"""What several stages take as input: models, runs and evaluation caches."""
