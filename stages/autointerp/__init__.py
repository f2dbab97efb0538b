"""Autointerp (appendices G and E.2): survey a run's features, explain them, cluster them."""
