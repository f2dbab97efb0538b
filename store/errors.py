"""The store's one error."""


class StoreError(Exception):
    """Something about the store that the user can fix. The message says how."""
