"""The stages. Each reads the store, calls the library, and records what it made."""
