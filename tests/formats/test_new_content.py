"""What counts as progress in a stream of messages or of bytes."""

import gc
import json
import random
import sys
import tracemalloc
from itertools import count
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch._formats.new_content import NewContent


def noise(n, size=16):
    return random.Random(n).randbytes(size)


def chat(delta, **fields):
    return "data: " + json.dumps({"choices": [{"delta": delta}], **fields})


WORK = {
    "a count": lambda n: f"{n + 1}",
    "a log": lambda n: f"12:00:{n:02} fetched page {n}",
    "a training log": lambda n: f"step={n} loss=0.{n}",
    "words in an unknown format": lambda n: json.dumps({"text": f"word{n} "}),
    "a field that measures progress": lambda n: json.dumps({"status": "pulling", "completed": n}),
    "a list of numbers": lambda n: json.dumps({"tokens": [n, 7]}),
    "errors on other subjects": lambda n: json.dumps({"error": f"no page {n}"}),
    "the same responses delta": lambda n: '{"type": "response.output_text.delta", "delta": "x"}',
    "the same chat delta": lambda n: chat({"content": "x"}),
    "a model's rising count": lambda n: chat({}, usage={"completion_tokens": n + 1}),
    "a long message that differs at its end": lambda n: "a" * 5000 + str(n),
}
SIGNS_OF_LIFE = {
    "a heartbeat": lambda n: json.dumps({"type": "heartbeat", "seq": n, "ts": 1767e6 + n}),
    "a number in a field": lambda n: json.dumps({"op": 1, "d": 251 + n}),
    "a ping": lambda n: "ping",
    "a counted ping": lambda n: f": keep-alive {n}",
    "an event's id": lambda n: f"id: {n}",
    "a status": lambda n: json.dumps({"status": "running", "event_id": f"e{n}", "eta": f"{n}s"}),
    "statuses that take turns": lambda n: ("polling", "not ready", "sleeping")[n % 3],
    "a wait": lambda n: f"still waiting ({n // 6}m {n % 6}0s)",
    "a wait in words": lambda n: f"Waiting... {n} seconds",
    "attempts": lambda n: f"connection refused, attempt {n}",
    "a timestamp": lambda n: f"2026-01-01T12:00:{n:02}.{n}Z no jobs",
    "a fresh id": lambda n: f"{UUID(bytes=noise(n))} no jobs",
    "a spinner": lambda n: f"{'⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏'[n % 10]} Thinking",
    "an empty delta with padding": lambda n: chat({"content": ""}, obfuscation=noise(n, 3).hex()),
    "blank deltas": lambda n: chat({"content": " " * (1 + n % 9)}),
    "a model's count that stands still": lambda n: chat({}, usage={"completion_tokens": 5}),
}
WAYS_IN = {
    "text": lambda content, text: content.message(text),
    "bytes": lambda content, text: content.message(text.encode()),
    "lines": lambda content, text: content.feed(f"{text}\r\n".encode()),
    "byte by byte": lambda content, text: sum(
        content.feed(bytes([byte])) for byte in f"{text}\n".encode()
    ),
}


def judged(message, way_in):
    content = NewContent()
    return [WAYS_IN[way_in](content, message(n)) for n in range(50)]


@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize("name", WORK)
def test_work_is_progress_every_time(name, way_in):
    assert all(judged(WORK[name], way_in))


@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize("name", SIGNS_OF_LIFE)
def test_a_sign_of_life_is_no_progress_once_it_has_been_heard(name, way_in):
    heard = 3 if way_in in ("text", "bytes") else 6  # A line may be cut, and has to repeat once.
    assert not any(judged(SIGNS_OF_LIFE[name], way_in)[heard:])


@pytest.mark.parametrize("message", ["", " \n", "{}", '{"token": {"text": ""}}', "[DONE]", "⠋ 3s"])
def test_a_message_that_holds_nothing_is_never_progress(message):
    assert not NewContent().message(message)


def test_a_binary_message_is_progress_only_while_it_is_new():
    content = NewContent()
    assert [content.message(noise(n)) for n in (1, 2, 2)] == [True, True, False]


@pytest.mark.parametrize(("others", "is_new"), [(31, False), (32, True)])
def test_a_message_is_recent_until_32_others_have_come(others, is_new):
    content = NewContent()
    for message in ("hello", *(f"page {n}" for n in range(others))):
        content.message(message)
    assert content.message("hello") == is_new


@pytest.mark.parametrize(
    "chunk",
    [lambda n: b".", lambda n: b"word ", lambda n: bytes(9000), lambda n: noise(n, 500)],
    ids=["dots", "words", "zeros", "noise"],
)
def test_bytes_that_come_with_no_line_break_are_progress(chunk):
    content = NewContent()
    content.feed(b"running the tests, which may take a while\n")
    assert all(content.feed(chunk(n)) for n in range(50))


@pytest.mark.parametrize("opening", ["", "tests/test_part_{}.py "], ids=["quiet", "by file"])
def test_each_dot_of_a_test_runner_is_progress_on_every_line(opening):
    content = NewContent()
    for line in range(3):
        content.feed(opening.format(line).encode())
        assert all(content.feed(b".") for _ in range(40))
        content.feed(b" [%3d%%]\n" % line)


@pytest.mark.parametrize("frame", ["\r{} Busy", "\b{}", "\x1b[2K\x1b[G\x1b[36m{}\x1b[0m Busy", " "])
def test_a_spinner_or_padding_on_a_pipe_is_no_progress(frame):
    content = NewContent()
    assert not any([content.feed(frame.format("|/-\\"[n % 4]).encode()) for n in range(50)][5:])


PIECES = [
    *(
        b"\n",
        b"\r\n",
        b"\x1b",
        b" ",
        b".",
        b"7",
        b"ping",
        b"data:",
        b"\xe2\xa0",
        b"\x8b",
        b"x" * 30,
    ),
    *(f"{message(1)}\n".encode() for message in (WORK | SIGNS_OF_LIFE).values()),
    *(b"page %d\n" % n for n in (0, 7, 8, 9, 39)),
    b"".join(b"page %d\n" % n for n in range(40)),
    b"ping\n" * 40,
    f"{chat({'content': 'x'})}\n".encode() * 40,
    b"y" * 70_000,
]
BYTES = st.lists(st.sampled_from(PIECES) | st.binary(max_size=3), max_size=8).map(b"".join)


@given(st.lists(BYTES, max_size=8), st.randoms())
def test_the_answer_is_the_same_however_the_bytes_are_split(writes, chance):
    whole, split, by_line = NewContent(), NewContent(), NewContent()
    for data in writes:
        cuts = sorted(chance.randint(0, len(data)) for _ in range(6))
        parts = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        expected = whole.feed(data)
        assert bool(sum(map(split.feed, parts))) == expected
        assert bool(sum(map(by_line.feed, data.splitlines(True)))) == expected


@pytest.mark.parametrize("flood", [b"%d" + b"x" * 999, b"%d" + b" " * 999, b"line %d\n"])
def test_memory_does_not_grow_with_the_stream(flood):
    content = NewContent()
    tracemalloc.start()
    try:
        for n in range(3000):
            content.feed(flood % n)
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def calls_to_feed(data):
    calls = count()
    gc.disable()  # A collection calls the callbacks of other tests' garbage.
    sys.setprofile(lambda *_: next(calls))
    try:
        NewContent().feed(data)
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(calls)


def test_only_the_last_lines_of_a_flood_are_read():
    assert calls_to_feed(b"a line\n" * 10_000) == calls_to_feed(b"a line\n" * 100)
