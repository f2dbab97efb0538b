"""The two causal studies, given functions that generate and grade text."""
