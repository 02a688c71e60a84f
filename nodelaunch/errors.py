"""Exit statuses of the launcher's own, and the error that carries one."""

USAGE = 2
HANG = 124
LAUNCH_FAILED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class LaunchError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""

    def __init__(self, message: str, status: int = USAGE) -> None:
        super().__init__(message)
        self.status = status
