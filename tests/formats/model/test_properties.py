"""What holds for any reply, on bodies that a seed puts together."""

import itertools
import json
import random
import sys
import tracemalloc

import pytest

from stallwatch._formats.model import ReplyReader
from stallwatch._formats.model.runaway import RunawayWatch
from tests.formats.model import replies
from tests.formats.model.replies import AWS, JSON, NDJSON, SSE, byte_by_byte, frame, read

MEGABYTE = 1 << 20
TYPES = [SSE, NDJSON, JSON, AWS]
OTHERS = [
    replies.UNKNOWN,
    replies.EMPTY,
    replies.BLANKS,
    replies.FAILURES,
    replies.ONCE,
    replies.TOOL_CALLS,
]
NOISE = [
    b"\n",
    b"\r",
    b"\r\n",
    b"\\",
    b'"',
    b"{",
    b"}",
    b"[",
    b":",
    b"data:",
    b"\xef\xbb\xbf",
    b"\0",
]


def pieces(table, content_type):
    return [p.encode() if isinstance(p, str) else p for p in table.get(content_type, {}).values()]


def reply(chance, content_type):
    """Mostly one kind of delta, as in a real stream, so that the hot path is in use."""
    content = pieces(replies.CONTENT, content_type)
    delta = chance.choice(content)
    others = [*content, *(piece for table in OTHERS for piece in pieces(table, content_type))]
    others = chance.sample(others, 3)
    return [delta if chance.random() < 0.6 else chance.choice(others) for _ in range(10)]


def damage(chance, body):
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(body))
        body = body[:at] + chance.choice(NOISE) + body[at + chance.randint(0, 3) :]
    return body


@pytest.mark.parametrize("known_only", [False, True])
@pytest.mark.parametrize("content_type", TYPES)
def test_the_same_bytes_are_progress_however_the_body_is_split(content_type, known_only):
    for seed in range(40):
        chance = random.Random(seed)
        events = reply(chance, content_type)
        body = b"".join(events)
        if seed % 3 == 0:
            body = damage(chance, body)
        # One byte is never a whole event, so this reading takes no hot path.
        expected = read(byte_by_byte(body), content_type, known_only=known_only)
        ends = [end for end in itertools.accumulate(map(len, events)) if end < len(body)]
        for cuts in ([], ends, ends[::2], ends[::3], sorted(chance.sample(range(len(body)), 5))):
            spans = list(itertools.pairwise([0, *cuts, len(body)]))
            progress = [any(expected.progress[a:b]) for a, b in spans] + expected.progress[-1:]
            result = read([body[a:b] for a, b in spans], content_type, known_only=known_only)
            assert result == expected._replace(progress=progress), (seed, cuts)


@pytest.mark.parametrize("content_type", TYPES)
def test_no_event_is_lost_in_a_batch_that_ends_in_content(content_type):
    others = [piece for table in OTHERS for piece in pieces(table, content_type)]
    for delta, other in itertools.product(pieces(replies.CONTENT, content_type), others):
        alone = read([delta, delta, other, delta], content_type)
        batched = read([delta, delta + other + delta], content_type)
        assert batched._replace(progress=[]) == alone._replace(progress=[]), (delta, other)


@pytest.mark.parametrize("content_type", [*TYPES, ""])
def test_no_bytes_raise(content_type):
    for seed in range(150):
        chance = random.Random(seed)
        chunks = [damage(chance, event) for event in reply(chance, chance.choice(TYPES))]
        chunks.insert(chance.randrange(10), chance.randbytes(chance.randrange(40)))
        assert {type(shown) for shown in read(chunks, content_type).progress} == {bool}, seed


def reshaped(value):
    """Every copy of a JSON value that has one part replaced by something of another type."""
    yield from (None, True, -1, 1e308, "x", [], [7], [[]], {}, {"x": {}})
    if isinstance(value, dict):
        yield from (value | {key: new} for key in value for new in reshaped(value[key]))
    elif isinstance(value, list) and value:
        yield from ([new, *value[1:]] for new in reshaped(value[0]))


def test_no_shape_of_a_known_event_raises():
    lines = b"".join(
        piece
        for table in (replies.CONTENT, replies.ONCE, replies.TOOL_CALLS)
        for content_type in (SSE, NDJSON, JSON)
        for piece in pieces(table, content_type)
    ).splitlines()
    texts = [line.removeprefix(b"data: ") for line in lines]
    events = [json.loads(text) for text in texts if text.startswith(b'{"') and text.endswith(b"}")]
    assert len(events) > 50
    for event in itertools.chain.from_iterable(map(reshaped, events)):
        result = read([replies.data(event)], listener=RunawayWatch().hear)
        assert all(isinstance(tool, str) for tool in result.tools), event


# A start, and what follows it for ever.
ENDLESS = {
    "a line": (SSE, b"data: ", b"A" * 500),
    "a comment": (SSE, b":", b"A" * 500),
    "a name": (SSE, b"event: ", b"A" * 500),
    "padding": (SSE, b"", b" " * 500),
    "an event's lines": (SSE, b"data: {\n", b"data: " + b"A" * 500 + b"\n"),
    "a json line": (NDJSON, b"{", b"A" * 500),
    "a string": (JSON, b'{"', b'\\"' * 250),
    "nesting": (JSON, b"", b"{" + b" " * 500),
    "parts": (AWS, replies.sagemaker("data: "), replies.sagemaker("A" * 500)),
    "a frame": (AWS, frame("chunk", "A" * 8 * MEGABYTE)[:99], b"A" * 500),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_memory_is_bounded(name):
    content_type, start, unit = ENDLESS[name]
    reader, chunk = ReplyReader(200, content_type), unit * 128
    tracemalloc.start()
    try:
        reader.feed(start)
        for _ in range(100):
            reader.feed(chunk)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * MEGABYTE


def work(content_type, start, unit, times):
    """How much the reader does, as the calls it makes and the bytes it allocates for each chunk.

    A reader that copied what it holds for every chunk would show in the bytes.
    """
    reader, calls, allocated = ReplyReader(200, content_type), itertools.count(), 0
    reader.feed(start)
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        for _ in range(times):
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            reader.feed(unit)
            allocated += tracemalloc.get_traced_memory()[1] - before
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return next(calls), allocated


@pytest.mark.parametrize("name", ENDLESS)
def test_work_grows_no_faster_than_the_body(name):
    (calls, allocated), (more_calls, more_allocated) = (work(*ENDLESS[name], n) for n in (50, 400))
    assert more_calls < 12 * calls
    assert more_allocated < 12 * allocated
