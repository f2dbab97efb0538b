"""Asking a judge model to grade texts, for the `judge` and `steer` stages."""
