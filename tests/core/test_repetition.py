import json
from datetime import UTC, datetime
from uuid import UUID

import pytest
from pydantic import BaseModel

from stallwatch._core.repetition import RecentSteps, ReplyTail
from stallwatch._formats.fingerprints import fingerprint, result_fingerprint


def repeats_after(steps):
    recent = RecentSteps()
    for step in steps:
        recent.add(str(step), fingerprint(step))
    return recent.repeats


@pytest.mark.parametrize(
    ("steps", "length"),
    [("aaa", 2), ("ababab", 4), ("aaab", 0), ([*range(64), 0], 1), ([*range(65), 0], 0)],
)
def test_a_repeat_equals_one_of_the_last_64_steps(steps, length):
    assert repeats_after(steps).length == length


def test_only_the_tools_of_the_present_streak_are_named():
    assert repeats_after("aabcbc").tools == ("b", "c")


def runs_away(text, size):
    tail = ReplyTail()
    return any(tail.add(text[at : at + size]) for at in range(0, len(text), size))


def block(length):
    return "<" + "." * (length - 1)


@pytest.mark.parametrize("size", [1, 7, 5000])
@pytest.mark.parametrize("length", [1, 3, 700, 1024])
def test_a_block_over_and_over_has_run_away(length, size):
    assert runs_away("Well: " + block(length) * (6000 // length), size)


@pytest.mark.parametrize("text", ["a" * 4095, block(1025) * 20, str(list(range(9000)))], ids=len)
def test_other_text_has_not(text):
    assert not runs_away(text, 5)


class Plain:
    def __init__(self, value):
        self.value = value


class Message(BaseModel):
    text: str
    tool_call_id: str


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, 2: "\ud800"}, {2: "\ud800", "a": 1}),
        (Plain(1), Plain(1)),
        (object(), object()),
        (Message(text="a", tool_call_id="1"), Message(text="a", tool_call_id="2")),
        (cycle(), cycle()),
    ],
)
def test_values_that_say_the_same_have_one_fingerprint(one, other):
    assert fingerprint(one) == fingerprint(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [(1, "1"), (["ab", "c"], ["a", "bc"]), (Plain(1), Plain(2)), (iter("a"), iter("b"))],
)
def test_other_values_do_not(one, other):
    assert fingerprint(one) != fingerprint(other)


def test_an_iterator_is_not_consumed():
    fingerprint({"items": (items := iter("ab"))})
    assert list(items) == ["a", "b"]


def test_a_value_that_cannot_be_read_equals_nothing():
    class Broken:
        def __repr__(self):
            raise OSError

    assert fingerprint(Broken()) != fingerprint(Broken())


def moment(n):
    return datetime(2026, 1, n, n, n, n, n, tzinfo=UTC)


def uuid(n):
    return UUID(int=0xABCDEF123456789ABCDEF123456789A * n)


FRESH = {
    "a uuid": lambda n: {"error": "not found", "ref": str(uuid(n))},
    "a uuid object": lambda n: [uuid(n)],
    "hex digits": lambda n: f"Not found. See /tmp/log-{uuid(n).hex}.txt",
    "a random id with a prefix": lambda n: f"Not found (req_011CXk{n}PzQwErTyUiOp)",
    "a request's number": lambda n: {"error": "not found", "request_id": n},
    "a short trace id in JSON text": lambda n: json.dumps({"traceId": f"t{n}"}),
    "an id after a long text": lambda n: f"{'word ' * 9000}{uuid(n)}",
    "a timestamp": lambda n: json.dumps({"when": moment(n).isoformat()}),
    "a time of day": lambda n: f"[{moment(n):%H:%M:%S}] not found",
    "a datetime object": lambda n: Plain(moment(n)),
    "whole seconds since 1970": lambda n: {"created_at": 1_767_000_000 + n},
    "seconds since 1970": lambda n: {"seen": 1_767_000_000.25 + n},
    "milliseconds since 1970": lambda n: f"failed {1_767_000_000_000 + n}",
}
OTHER = {
    "a count": lambda n: {"rows": n, "request_id": str(uuid(n))},
    "a count in a long text": lambda n: f"{'word ' * 9000}{n}{' word' * 9000}",
    "a percentage": lambda n: f"{n}% done",
    "the time that is left": lambda n: f"{n} min left, or 0{n}:00",
    "an order's number": lambda n: {"order_id": n},
    "a large size": lambda n: {"bytes": 1_767_000_000 + n},
    "a long number": lambda n: 4 * 10**17 + n,
    "a short hash": lambda n: f"3ebfc8c{n}",
    "a date": lambda n: moment(n).date().isoformat(),
    "a place in a file": lambda n: f"main.py:{n}:12",
}


@pytest.mark.parametrize("name", FRESH)
def test_a_fresh_id_or_timestamp_does_not_make_a_result_new(name):
    assert result_fingerprint(FRESH[name](1)) == result_fingerprint(FRESH[name](2))


@pytest.mark.parametrize("name", FRESH)
def test_a_fresh_id_or_timestamp_makes_arguments_new(name):
    assert fingerprint(FRESH[name](1)) != fingerprint(FRESH[name](2))


@pytest.mark.parametrize("name", OTHER)
def test_any_other_number_makes_a_result_new(name):
    assert result_fingerprint(OTHER[name](1)) != result_fingerprint(OTHER[name](2))


def test_a_result_that_cannot_be_compared_equals_nothing():
    assert result_fingerprint(iter("a")) != result_fingerprint(iter("a"))
