"""Exit statuses of the launcher's own, and the errors that carry one."""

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


class SnapshotError(LaunchError):
    """A save or a load is refused, and would be again. A rank that dies of it is not restarted."""

    def __init__(self, message: str, status: int = LAUNCH_FAILED) -> None:
        super().__init__(message, status)


class RankError(LaunchError):
    """A job that launch() has started has failed. The message is the report of its first cause."""

    rank: int | None = None  # None where no one rank is to blame, as in some hangs
    host: str | None = None
    traceback: str = ""  # or whatever else the rank's last words were
