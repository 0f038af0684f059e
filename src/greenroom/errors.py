"""The two ways in which Greenroom gives up. Each message names the cause and the fix."""


class InputError(ValueError):
    """Something that the user gave can't be used. The command line exits with status 2."""


class RunError(RuntimeError):
    """A run that had started can't go on. The command line exits with status 1."""
