"""What a LangChain model is told with a tool's result: of a cut, of a stop, and the run's notes."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from stallwatch._hooks.frameworks import Call, CallFailed
from stallwatch._hooks.langchain_questions import note_question, with_all_replies
from stallwatch._hooks.notes import notes_among, take_notes
from stallwatch._patching import contain_faults, post, working_for_run
from stallwatch._tracking.tracker import current

# The call that `BaseTool.run` has begun here, until the callback handler is told of it.
_unclaimed: ContextVar[list[Call] | None] = ContextVar("stallwatch.langchain", default=None)
_job: ContextVar["_Job | None"] = ContextVar("stallwatch.langchain_job", default=None)


def convert_input(convert: Any, _: object, args: Any, kwargs: Any) -> Any:
    """Every call of a chat model takes its messages from here."""
    prompt = convert(*args, **kwargs)
    with contain_faults("langchain"):
        messages = getattr(prompt, "messages", ())
        note_question(messages)
        whole = with_all_replies(_with_all_results(messages))
        for place, note in notes_among(getattr(each, "tool_call_id", None) for each in whole):
            whole[place] = _with_note(whole[place], note)
        if whole != list(messages):
            prompt = prompt.model_copy(update={"messages": whole})
    return prompt


def _with_note(message: Any, note: str) -> Any:
    """Some models convert their messages twice, so it may be there already."""
    content, block = message.content, {"type": "text", "text": note}
    if isinstance(content, str):
        content += "" if note in content else note
    elif block not in content:
        content = [*content, block]
    return message.model_copy(update={"content": content})


def validate_history(validate: Any, _: object, args: Any, kwargs: Any) -> Any:
    """`create_react_agent` refuses a history that the model call is about to have made whole."""
    with contain_faults("langchain"):
        args = (_with_all_results(args[0]), *args[1:])
    return validate(*args, **kwargs)


def _with_all_results(messages: Sequence[Any]) -> list[Any]:
    """A stop leaves the saved thread with calls that have no result, which every API refuses.

    The saved state is not touched: mending it loses to the writes that LangGraph has pending.
    """
    stopped = current().stopped_tool_note
    whole: list[Any] = []
    unanswered: dict[str, str] = {}  # Of the last reply alone, since a later one may reuse an id.
    for message in messages:
        if hasattr(message, "tool_call_id"):
            unanswered.pop(message.tool_call_id, None)
        else:
            whole += [_failure(stopped, name, call_id) for call_id, name in unanswered.items()]
            calls = getattr(message, "tool_calls", ())
            unanswered = {call["id"]: call["name"] for call in calls if call["id"]}
        whole.append(message)
    return whole


def run_tool(run: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    """A tool that a model asked for is cut if it stalls, and answers with an error."""
    if (call := _begin(tool, kwargs)) is None:
        return run(*args, **kwargs)
    try:
        with call:
            result = run(*args, **kwargs)
    finally:
        if (job := _job.get()) is None or not job.wait.expired():  # Else it has been answered.
            take_notes(kwargs["tool_call_id"])
    return _cut(call, tool, kwargs["tool_call_id"]) if call.error else result


async def arun_tool(run: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    if (call := _begin(tool, kwargs)) is None:
        return await run(*args, **kwargs)
    try:
        with call:
            result = await run(*args, **kwargs)
    finally:
        take_notes(kwargs["tool_call_id"])
    return _cut(call, tool, kwargs["tool_call_id"]) if call.error else result


async def await_tool(ainvoke: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    """A plain function runs in a pool. Once it is cut, the agent goes on without its thread."""
    if tool.coroutine:
        return await ainvoke(*args, **kwargs)
    token = _job.set(job := _Job())
    try:
        async with job.wait:
            return await ainvoke(*args, **kwargs)
    except TimeoutError:
        if job.call is None or not job.wait.expired():
            raise
        job.call.span.tool_result(job.call.arguments, job.call.error)
        take_notes(job.call_id)
        return _cut(job.call, tool, job.call_id)
    finally:
        with suppress(ValueError):  # The collector closes a coroutine in another context.
            _job.reset(token)


class _Job:
    """A task's wait for a tool. The call begins in its thread: a wait for the pool is no stall."""

    def __init__(self) -> None:
        self.wait = asyncio.timeout(None)
        self.call: Call | None = None
        self.call_id = ""
        self._loop = asyncio.get_running_loop()

    def cut(self) -> None:
        post(self._loop, self._give_up)

    def _give_up(self) -> None:
        if self.call is not None and self.call.has_stalled():
            with suppress(RuntimeError):  # The wait is over.
                self.wait.reschedule(self._loop.time())


def _begin(tool: Any, kwargs: Any) -> Call | None:
    if (tracker := working_for_run()) is None or not kwargs.get("tool_call_id"):
        return None
    if (job := _job.get()) is not None and job.call is None:
        call = job.call = Call.of_tool(tracker, tool.name, cut=job.cut)
        job.call_id = kwargs["tool_call_id"]
    else:
        call = Call.of_tool(tracker, tool.name)
    _unclaimed.set([call])
    return call


def claim_call() -> Call | None:
    """The call of the tool that is starting here, if it has been begun already."""
    begun = _unclaimed.get()
    return begun.pop() if begun and begun[0].is_open else None


def _cut(call: Call, tool: Any, call_id: str) -> Any:
    call.end(CallFailed())
    return _failure(call.error, tool.name, call_id)


def _failure(text: str, name: str, call_id: str) -> Any:
    from langchain_core.messages import ToolMessage

    return ToolMessage(text, name=name, tool_call_id=call_id, status="error")
