"""Asking a program, such as squeue or nvidia-smi, that may be missing, failing or stuck."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

NO_ANSWER = "no answer"


class ProgramOutput(NamedTuple):
    out: str = ""
    err: str = ""
    problem: str = ""  # in one line; empty if it exited with 0


def ask(
    command: Sequence[str],
    environ: Mapping[str, str],
    timeout: float | None = 60,
    errors: str = "replace",
) -> ProgramOutput:
    """It blocks, and never raises."""
    import subprocess  # here, as a plain start asks nothing

    try:
        done = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors=errors,
            timeout=timeout,
        )
    except OSError as error:
        return ProgramOutput(problem=str(error.strerror))
    except subprocess.TimeoutExpired:
        return ProgramOutput(problem=NO_ANSWER)
    said = done.stderr.strip().partition("\n")[0] or f"status {done.returncode}"
    return ProgramOutput(done.stdout, done.stderr, said if done.returncode else "")
