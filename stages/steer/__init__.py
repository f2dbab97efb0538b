"""The `steer` stage."""
