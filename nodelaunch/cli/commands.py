"""Each command, with its module and function. A command's code is imported once it is chosen."""

COMMANDS = {
    **{name: (name, "main") for name in ("run", "check", "stacks", "clean", "submit")},
    **{name: ("jobs", name) for name in ("status", "wait", "logs", "stop")},
}
