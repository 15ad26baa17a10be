import pytest
from pydantic import BaseModel

from stallwatch._core.repetition import RecentSteps, ReplyTail
from stallwatch._formats.fingerprints import fingerprint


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
