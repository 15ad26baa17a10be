"""Print the words that a chat can read, as a file to translate.

Name that file in the setting message_file, or pass it as messages=.
"""

import json
from argparse import ArgumentParser, Namespace

from stallwatch._cli.context import Context
from stallwatch._config.templates import placeholders
from stallwatch._core.english import GROUPS

EXAMPLES = """
    stallwatch messages
"""

_INTRODUCTION = """\
# stallwatch's words for the chat. Save this as UTF-8. A key that you leave out stays English.
# A template may use the placeholders listed above it, in any order, or leave them out.
# Write {{ and }} for braces. {tool}, {activity} and {subject} come in quotes already.
# {details} is a list of facts in brackets with a space before it, or nothing."""


def declare(parser: ArgumentParser) -> None:
    """It has no options of its own."""


async def execute(args: Namespace, context: Context) -> int:
    lines = _INTRODUCTION.splitlines()
    for heading, templates in GROUPS.items():
        lines += ["", f"## {heading}"]
        for key, template in templates.items():
            if known := placeholders(template):
                lines.append(f"# {' '.join(known)}")
            lines.append(f"{key}: {json.dumps(template)}")
    context.console.print(*lines)
    return 0
