"""The finished steps in the requests of OpenAI, Anthropic, Gemini, Bedrock and Ollama."""

import json
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

from stallwatch._formats.fingerprints import fingerprint
from stallwatch._formats.model.providers.base import Event, dig, objects

_CALLS = ("function_call", "custom_tool_call", "tool_use")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_result")
_MOST_AWAITED = 256


class History:
    """Which results the requests of one run have shown. It keeps only hashes and tools' names."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_first = True
        self._shown: set[int] = set()
        self._awaited: dict[str, tuple[object, bytes]] = {}

    def new_steps(self, body: object) -> list[tuple[str, bytes, object]]:
        """The tool, the hash of the arguments and the result of each step that is new.

        `body` is JSON, parsed or not. Anything else, such as a stream, is left unread.
        """
        request, new = parsed(body), []
        with self._lock:
            is_first, self._is_first = self._is_first, False
            earlier = _results_of_earlier_turns(request)
            for place, (key, call_id, call, result) in enumerate(_results(request)):
                if key not in self._shown and place >= earlier:
                    new.append((call, self._awaited.pop(call_id, None), result))
                self._shown.add(key)
        steps = []
        for call, awaited, result in () if is_first else new:
            name, arguments = _asked(call) if call else awaited or (None, b"")
            if isinstance(name, str):
                steps.append((name, arguments, _without_cache_marks(result)))
        return steps

    def hear(self, event: Event) -> None:
        """Note the calls in a Responses reply: after `previous_response_id`, none is sent back."""
        if not ("item" in event or "output" in event or "response" in event):
            return  # This is a delta, of which there are thousands.
        done = [event.get("item")] if event.get("type") == "response.output_item.done" else []
        for item in objects(done or event.get("output") or dig(event, "response", "output")):
            if item.get("type") in _CALLS:
                asked = _asked(item)
                with self._lock:
                    self._awaited[str(item.get("call_id"))] = asked
                    if len(self._awaited) > _MOST_AWAITED:
                        del self._awaited[next(iter(self._awaited))]


def question_of(request: object) -> bytes:
    """A hash of the last thing that a request says to the model, or of all of it."""
    *_, last = request, *_messages(request)
    return fingerprint(last)


def _results(request: object) -> Iterator[tuple[int, str, Event | None, object]]:
    """Each result, after what tells it from all others, its call's id and its call."""
    # Some servers give every call the same id, or none. Such calls are answered in order.
    calls: defaultdict[str, deque[Event]] = defaultdict(deque)
    uses: Counter[str] = Counter()
    answered: set[str] = set()
    for message in _messages(request):
        for item in _items(message):
            if item.get("type") in _CALLS:
                name = str(item.get("call_id") or item.get("id"))
                if name in answered:  # Any call of the last round that is left will get no result.
                    answered.remove(name)
                    calls[name].clear()
                calls[name].append(item)
            elif _is_result(item):
                name = str(
                    item.get("tool_call_id") or item.get("call_id") or item.get("tool_use_id")
                )
                uses[name] += 1
                answered.add(name)
                call = calls[name].popleft() if calls[name] else None
                yield hash((name, uses[name])), name, call, item.get("content", item.get("output"))


def _results_of_earlier_turns(request: object) -> int:
    """How many the model had answered before the person last wrote.

    A run's first request may be on another subject, such as a title, and show no history.
    """
    seen = answered = earlier = 0
    for message in _messages(request):
        items, role = list(_items(message)), message.get("role")
        if results := sum(map(_is_result, items)):
            seen += results
        elif role == "user":
            earlier = answered
        elif role in ("assistant", "model") or any(i.get("type") in _CALLS for i in items):
            answered = seen
    return earlier


def _messages(request: object) -> Iterable[Event]:
    return objects(dig(request, "messages") or dig(request, "input") or dig(request, "contents"))


def _items(message: Event) -> Iterator[Event]:
    """A message and its parts. Calls and results that have no type are given Anthropic's."""
    for call in objects(message.get("tool_calls")):
        yield {**call, "type": "tool_use"}
    for item in (message, *objects(message.get("content") or message.get("parts"))):
        inner = item.get("functionCall") or item.get("toolUse")
        kind = "tool_use" if inner else "tool_result"
        inner = inner or item.get("functionResponse") or item.get("toolResult")
        if isinstance(inner, dict):
            name = inner.get("toolUseId") or inner.get("name")
            renamed = {"input": inner.get("args"), "output": inner.get("response")}
            yield {**renamed, **inner, "type": kind, "call_id": name}
        else:
            yield item


def _is_result(item: Event) -> bool:
    return item.get("type") in _RESULTS or item.get("role") == "tool"


def _asked(call: Event) -> tuple[object, bytes]:
    asked = call.get("function") or call.get("custom") or call
    return dig(asked, "name"), fingerprint(parsed(dig(asked, "arguments") or dig(asked, "input")))


def parsed(value: object) -> object:
    """What JSON text says. Any other value is given back."""
    try:
        return json.loads(value) if isinstance(value, str | bytes | bytearray) else value
    except (ValueError, RecursionError):
        return value


def _without_cache_marks(result: object) -> object:
    if blocks := objects(result):
        return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
    return result
