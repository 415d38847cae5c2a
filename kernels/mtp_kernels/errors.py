"""The error and the warning that users see."""


class MtpError(Exception):
    """A problem that the user can fix. The message is one line: the cause, then the fix."""


class MtpWarning(UserWarning):
    """The run goes on, but it is slower or its figures are less trustworthy than they could be."""
