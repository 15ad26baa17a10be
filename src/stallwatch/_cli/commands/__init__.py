"""The commands. Each has `EXAMPLES`, `declare` and `execute`, and its docstring is its help."""

from stallwatch._cli.commands import cancel, config, continue_, messages, reap, run, status, suggest

COMMANDS = {
    "run": run,
    "status": status,
    "cancel": cancel,
    "continue": continue_,
    "reap": reap,
    "suggest": suggest,
    "config": config,
    "messages": messages,
}
