"""The exceptions that end a command without a traceback."""


class UserError(Exception):
    """An error that the user can correct. It is printed as one message that names the cause."""


class WriteError(UserError, OSError):
    """A file could not be written, for example because the disk is full. The message names the file."""


class JobExit(Exception):
    """Ends a job that has printed its reason, with the exit status `args[0]`. Unlike SystemExit, a sweep continues."""
