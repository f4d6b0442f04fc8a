"""The error that the commands report without a traceback."""


class UsageError(Exception):
    """A fault in what the user asked for, reported in one line and without a traceback."""
