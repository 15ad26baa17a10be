"""Which descriptions of activity are stallwatch's own, and the key that translates each.

They are recognised by their text. So whatever reports one passes a plain string, `Activity` and
the log hold just that, and many descriptions share one key. A test finds those that are missing.
"""

import re
from collections.abc import Iterable

WAITING = "waiting for a reply"

_ACTIVITIES = {
    "activity_call_finished": "API call( .+)? finished",
    "activity_call_failed": "API call( .+)? failed|retrying a failed model call",
    "activity_waiting": "API call( .+)?|waiting for a reply|calling the model"
    "|a keep-alive with no content",
    "activity_receiving": "receiving (a reply|the model's response)",
    "activity_output": "writing (to a closed )?output|waiting for its output to be read"
    "|streaming its answer",
    "activity_tool_finished": "(tool|the MCP tool)( (?P<name>.+))? (finished|answered)",
    "activity_tool_failed": "tool( (?P<name>.+))? failed",
    "activity_other": "ready|planning|continuing|finished a step|reported an error"
    "|running a tool|tool .+ reported progress|calling the MCP tool .+|an HTTP request"
    "|child run( finished| failed)?|wait( for .+)?( finished| failed)?|a subagent is working"
    "|declined a (question|permission request)|compact(ing|ed) the conversation"
    "|running the node .+|the node .+ (finished|failed)|sent the event .+"
    "|a node wrote to the stream|a node's heartbeat",
}
_SUBJECTS = {
    "a child run": "subject_child",
    "a child run to start": "subject_child",
    "on_output": "subject_answer",
    "an answer to a question": "subject_answer",
    "approval of a command": "subject_answer",
}
_LONGEST = 1100  # A span's longest name, and the words around it.


def own_activity(description: str, trail: Iterable[str] = ()) -> tuple[str, str] | None:
    """The key and any tool's name, or None if the description is the agent's own text."""
    if len(description) > _LONGEST:
        return None
    for key, pattern in _ACTIVITIES.items():
        if found := re.fullmatch(pattern, description, re.DOTALL):
            return key, found.groupdict().get("name") or ""
    # A protocol says "running bash". An agent's own "running tests" names no tool of the run's.
    verb, _, tool = description.partition(" ")
    if verb == "running" and any(span.startswith(f"tool {tool}: ") for span in trail):
        return "activity_other", ""
    return None


def own_subject(subject: str) -> str | None:
    """The key for what a wait is for, or None if that is the agent's own text."""
    return _SUBJECTS.get(subject)
