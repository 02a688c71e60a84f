"""Takes a process from the interpreter's start to the point where it is a rank.

A standby or a fork server is `python -u script` itself, held up in sitecustomize before the script
is opened. Once it has a rank it returns from there, and the interpreter runs the script as it
always does. That is why __main__, tracebacks, atexit and exit codes need no imitation.
"""

from __future__ import annotations


def start(settings: dict[str, str]) -> None:
    if "line" in settings:
        from .line import Line
        from .standby import Standby

        line = Line(int(settings["line"]))
        if "serve" in settings:
            from .forkserver import ForkServer

            ForkServer(line).run(lambda own_line: Standby(own_line).run("record" in settings))
        else:
            Standby(line).run("record" in settings)
    elif "record" in settings:
        from .importlog import ImportLogger

        ImportLogger().start()
    elif "wrapped" in settings:
        from .exitcode import record_exit_code

        record_exit_code()
