from typing import Literal

ErrorKind = Literal[
    "invalid_argument", "bad_file", "unsupported", "no_device", "out_of_memory", "device_failure"
]


class Error(Exception):
    """Bad input, or a device that is absent or has failed. The message names the cause."""

    __module__ = "nybble"

    def __init__(self, message: str, kind: ErrorKind = "invalid_argument") -> None:
        super().__init__(message)
        self.kind = kind


class MissingLayerError(Error, KeyError):
    """Also a KeyError, as a mapping owes its callers."""

    __str__ = Error.__str__  # KeyError would quote the message.
