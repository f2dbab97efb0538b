"""The error that a user can mend."""


class InputError(Exception):
    """A mistake in what was asked for. The message gives the cause and the mend."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_positive(config: object, *names: str, or_zero: bool = False) -> None:
    """Check the named fields of a config. None, which stands for a default, passes."""
    for name in names:
        value = getattr(config, name)
        require(
            value is None or 0 < value < float("inf") or (or_zero and value == 0),
            f"{name} must be {'0 or more' if or_zero else 'above 0'}, not {value}.",
        )
