"""The error for bytes from another party. Importing it loads no library."""


class MalformedDataError(ValueError):
    """A key, ciphertext or message is truncated, has other parameters, or is out of range."""

    @classmethod
    def describe(cls, name: str, reason: object) -> "MalformedDataError":
        return cls(f"{name} is invalid: {reason}. Get a new copy from the party that made it.")
