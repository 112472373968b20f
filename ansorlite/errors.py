"""The errors that a user can cause."""


class Error(Exception):
    """Something is wrong with what was asked for; the message names the cause."""


class Unsupported(Error):
    """The request is valid, but ansorlite cannot compile it."""


class WrongAnswer(Error):
    """A kernel or a network disagreed with its reference."""
