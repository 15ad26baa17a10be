"""The commands. Each has `EXAMPLES`, `declare` and `execute`, and its docstring is its help."""

from stallwatch._cli.commands import cancel, config, continue_, messages, reap, run, status

COMMANDS = {
    "run": run,
    "status": status,
    "cancel": cancel,
    "continue": continue_,
    "reap": reap,
    "config": config,
    "messages": messages,
}
