"""The language model under study: find it, read a layer, write to a layer."""
