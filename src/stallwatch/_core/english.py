"""The English catalogue: every template that a person in the chat can read.

Its keys, and the placeholders that each has here, are API. Those that are named after a `Reason`,
a `State` or a `Liveness` are looked up by that name, so a new reason needs `ended_<reason>` and
`reason_<reason>`, and nothing else.
"""

from stallwatch._core.lifecycle import Reason

GROUPS = {
    "Why a run ended: the first line of its message, and the text of SessionBusy.": {
        "ended_idle": "The agent timed out after {limit} with no activity.",
        "ended_progress": "The agent timed out after {limit} with no progress.",
        "ended_total": "The agent timed out at its total time limit of {limit}.",
        "ended_stalled": "The agent timed out when one of its steps made no progress for {limit}.",
        "ended_startup": "The agent's worker never became ready, and timed out after {limit}.\n"
        "Inspect its output for the cause, then retry.",
        "ended_wait": "The agent timed out after waiting {limit} for {subject} with no answer"
        "{details}.",
        "ended_wait_unnamed": "The agent timed out after waiting {limit} with no answer{details}.",
        "ended_wait_reader": "The request timed out because the reader of its reply read nothing "
        "for {limit}.",
        "ended_queue_session": "The request timed out before it started, after waiting {limit} "
        "for an earlier request in this session to finish.",
        "ended_queue_slot": "The request timed out before it started, after waiting {limit} "
        "for a free execution slot.",
        "ended_queue_store": "The request timed out before it started, after waiting {limit} "
        "for the service's store to answer.",
        "ended_repetition": "The agent was stopped because it kept repeating itself.",
        "ended_error": "The agent ran into an error and could not finish.",
        "ended_exited": "The agent's program exited before it finished its work.",
        "ended_requested": "The request was cancelled.",
        "ended_superseded": "The request was replaced by a newer one.",
        "ended_parent": "The task was cancelled because the request it belongs to has ended.",
        "ended_shutdown": "The request was cancelled because the service is shutting down.",
        "ended_evicted": "The request was dropped because it no longer holds this session.",
        "ended_busy": "The agent is busy with an earlier request. Try again when it has finished.",
        "ended_overloaded": "The service is overloaded right now. Try again in a moment.",
        "ended_overloaded_store": "The service cannot use its store right now. "
        "Try again in a moment.",
        "ended_closed": "The service is shutting down and takes no new requests. "
        "Try again shortly.",
    },
    "After a timeout: where the agent was, a likely cause, and what could not be stopped.": {
        "was_stuck": "It was stuck on the tool {tool}{details}.",
        "was_using": "It was using the tool {tool}{details}.",
        "was_hidden": "It was using the tool {tool}{details}. The program hides that work, "
        "which may still have been going on.",
        "was_queued": "It was waiting for a free thread in a pool that is full{details}.",
        "was_reported": "The last thing it reported was {activity}{details}.",
        "was_unknown": "It did not report what it was doing{details}.",
        "was_repeating": "The agent has repeated earlier steps with {tool} ({count} in a row).",
        "was_repeating_reply": "The model has given the same reply again ({count} in a row).",
        "cause_model": "It was waiting for the model.",
        "cause_program": "It was waiting for the program {name}.",
        "cause_host": "It was waiting for a reply from {name}.",
        "cause_function": "It was in the function {name}.",
        "cause_tool": "It may have been running a tool that the model asked for: {tool}.",
        "cause_rate_limit": "The model's last reply was a rate limit (HTTP {status}).",
        "left_live": "It has not stopped yet, and may still be running in the background.",
        "left_unverifiable": "Its processes could not be confirmed as stopped, and may still run.",
    },
    "What to do next. The settings config_hint and retry_hint come before these.": {
        "raise_limit": "To allow more time, raise {setting} (0 means no limit).",
        "raise_derived": "To allow more time, raise {setting} "
        "(by default twice {idle_setting}; 0 means no limit).",
        "raise_wait": "To allow more time, raise {setting} "
        "(a wait may last ten times as long; 0 means no limit).",
        "raise_quiet_for": "To allow more time, raise the tool's quiet_for, or {setting} "
        "(0 means no limit).",
        "raise_quiet_tools": "To allow more time, raise the tool's time in {setting} "
        "(it may be unlimited).",
        "raise_quiet_models": "To allow more time, raise the model's time in {setting} "
        "(it may be unlimited).",
        "raise_first_token": "If the model is slow to begin, set {setting} to a longer time, "
        "or list the model in {models_setting}.",
        "raise_repeated_replies": "If that is intended, raise {setting} (0 means no limit).",
        "raise_repeats": "If that is intended, list the tool in {exempt_setting}, "
        "or raise {setting} (0 means no limit).",
        "setting_in_file": "{setting} in {file}",
        "retry_hint": "Send your message again to retry, or use /reset to start a fresh session.",
    },
    "Notices. One of the last three may follow notice_idle or notice_no_progress.": {
        "notice_queued_session": "Your request is waiting for an earlier request in this session "
        "to finish.",
        "notice_queued_slot": "Your request is waiting for a free execution slot.",
        "notice_queued_store": "Your request is waiting for the service's store to answer.",
        "notice_working": "Still working after {duration}{details}.",
        "notice_silent": "Still waiting for the agent after {duration}{details}.",
        "notice_idle": "The agent has shown no activity for {duration}{details}.",
        "notice_no_progress": "The agent has made no progress for {duration}{details}.",
        "stop_unless_progress": "It will be stopped in {duration} unless it makes progress.",
        "stop_unless_active": "It will be stopped in {duration} unless it responds.",
        "stop_at_total": "It will be stopped in {duration} at its total time limit.",
    },
    "What the model is told, and the person does not see.": {
        "note_stopped": "Your previous turn was stopped before it finished.",
        "note_tools": "These tools were under way, and may have taken effect: {tools}. "
        "Check before you run them again.",
        "note_live": "Its work may still be going on.",
        "note_tool_cut": "The tool {name} stalled: it was stopped after {limit} with no progress. "
        "It may have taken effect, so check before you run it again.",
        "note_tool_stopped": "This call was stopped before its result was recorded. "
        "It may have taken effect.",
        "note_repeating": "You have repeated earlier steps {count} times in a row, with the same "
        "results. Try another way, or tell the user what is in the way.",
        "note_late": "At most {duration} of this turn's time is left. "
        "Finish now with what you have.",
    },
    "Run.summary: one line for each state.": {
        "summary_queued_session": "queued for {duration} "
        "(waiting for an earlier request in this session to finish)",
        "summary_queued_slot": "queued for {duration} (waiting for a free execution slot)",
        "summary_queued_store": "queued for {duration} (waiting for the service's store to answer)",
        "summary_starting": "starting for {duration}{details}",
        "summary_running": "running for {duration}{details}",
        "summary_completed": "completed after {duration}{details}",
        "summary_failed": "failed after {duration}{details}",
        "summary_timed_out": "timed out after {duration}{details}",
        "summary_cancelled": "cancelled after {duration}{details}",
        "summary_rejected": "rejected after {duration}{details}",
    },
    "The facts that {details} lists.": {
        "fact_iteration": "iteration {count}",
        "fact_tool": "in the tool {tool}",
        "fact_reported": "last reported {activity}",
        "fact_waiting": "waiting for {subject}",
        "fact_idle": "idle {duration}",
        "fact_last_activity": "last activity {duration} ago",
        "fact_last_progress": "last progress {duration} ago",
        "fact_live": "still running",
        "fact_unverifiable": "exit not confirmed",
    },
    "The reason, as a fact in the summary of a run that has ended.": {
        f"reason_{reason}": reason.value for reason in Reason
    },
    "An {activity} or a {subject} that is stallwatch's own. Each stands for several like it.": {
        "activity_waiting": "waiting for a reply",
        "activity_receiving": "receiving a reply",
        "activity_output": "writing output",
        "activity_call_finished": "API call finished",
        "activity_call_failed": "API call failed",
        "activity_tool_finished": "tool {name} finished",
        "activity_tool_failed": "tool {name} failed",
        "activity_other": "working",
        "subject_answer": "an answer",
        "subject_child": "a child run",
    },
    "A {tool} whose name stallwatch has made up, for work that a program gives no name.": {
        "name_compaction": "compaction",
        "name_subagent": "Agent",
        "name_tool": "tool",
    },
    "Units and punctuation.": {
        "hours": "{count} h",
        "minutes": "{count} min",
        "seconds": "{count} s",
        "decimal_mark": ".",
        "quoted": '"{text}"',
        "details": " ({facts})",
        "separator": ", ",
    },
}

ENGLISH = {key: template for group in GROUPS.values() for key, template in group.items()}
