"""`status` and `rm`: what a store holds, and freeing its disk."""
