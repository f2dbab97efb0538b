"""The figures and tables of the two steering studies."""
