"""One job graph for sweeps, recipes, dry runs and several workers."""
