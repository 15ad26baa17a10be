"""Which bytes of a reply are progress, and what the reply came to."""

import json

import pytest

from stallwatch._formats.model import ReplyReader
from tests.formats.model import replies
from tests.formats.model.replies import (
    AWS,
    BLANKS,
    CONTENT,
    EMPTY,
    ERROR,
    FAILURES,
    JSON,
    NDJSON,
    ONCE,
    SSE,
    TOOL_CALLS,
    UNFRAMED,
    UNKNOWN,
    byte_by_byte,
    call,
    chat,
    data,
    frame,
    gemini,
    line,
    read,
    sagemaker,
    typed,
)

MEGABYTE = 1 << 20
TEXT = chat(delta={"content": "a"})
BOM = b"\xef\xbb\xbf"


def each(*tables, but=()):
    cases = [
        pytest.param(content_type, piece, id=f"{content_type.split('/')[1]}: {name}")
        for table in tables
        for content_type, pieces in table.items()
        for name, piece in pieces.items()
        if content_type not in but
    ]
    return pytest.mark.parametrize(("content_type", "piece"), cases)


def first_content(content_type):
    return next(iter(CONTENT[content_type].values()))


@each(CONTENT, UNFRAMED)
def test_content_is_progress_every_time(content_type, piece):
    result = read([piece] * 3, content_type)
    assert result.progress[:3] == [True] * 3
    assert result.succeeded


@each(UNKNOWN)
def test_an_unknown_event_is_progress_only_while_it_is_new(content_type, piece):
    progress = read([piece] * 4, content_type).progress
    assert progress[0]
    assert not any(progress[2:])


@each(BLANKS)
def test_a_long_run_of_blanks_is_no_progress(content_type, piece):
    content = first_content(content_type)
    progress = read(([content] * 2 + [piece] * 10) * 2, content_type).progress
    assert progress[:-1] == ([True] * 10 + [False] * 2) * 2


def test_blanks_are_no_progress_though_their_tokens_are_counted():
    events = [data(gemini({"text": " "}, candidatesTokenCount=n)) for n in range(1, 20)]
    assert not any(read(events).progress[8:])


@pytest.mark.parametrize(
    "event", [TEXT, line({"token": {"text": "a"}}), line(gemini({"text": "a"}))]
)
def test_an_event_that_sagemaker_splits_is_progress_once_it_is_whole(event):
    parts = [sagemaker(event[:9]), sagemaker(event[9:])]
    assert read(parts * 3, AWS).progress[:-1] == [False, True] * 3


@each(EMPTY, FAILURES)
def test_what_can_go_on_for_ever_is_no_progress(content_type, piece):
    result = read([piece] * 3, content_type)
    assert not any(result.progress)
    assert not result.succeeded


@each(EMPTY, but=["text/plain"])
def test_what_is_empty_is_no_progress_after_any_content(content_type, piece):
    for content in CONTENT[content_type].values():
        result = read([content, content, piece, piece], content_type)
        assert not any(result.progress[2:]), content
        assert result.succeeded, content


@each(FAILURES)
def test_a_failure_after_content_fails_the_reply(content_type, piece):
    content = first_content(content_type)
    result = read([content, content, content + piece], content_type)
    assert not result.succeeded


@each(ONCE)
def test_a_count_or_an_ending_is_progress_only_once(content_type, piece):
    assert read([piece] * 3, content_type).progress == [True, False, False, False]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_line_ending_and_a_byte_order_mark_change_nothing(newline):
    for table in (CONTENT, UNKNOWN, EMPTY, FAILURES):
        for name, piece in table[SSE].items():
            body = piece.replace("\n", newline).encode()
            for chunks in ([body], [BOM + body], byte_by_byte(BOM + body)):
                assert any(read(chunks).progress[:-1]) == (table in (CONTENT, UNKNOWN)), name


def test_a_prompt_is_progress_for_as_long_as_its_count_rises():
    result = read(map(replies.prompt_progress, [0, 64, 128, 128, 64, 128, 192]))
    assert result.progress[:-1] == [False, True, True, False, False, False, True]


def test_a_reply_that_only_read_its_prompt_did_not_succeed():
    assert not read([replies.prompt_progress(64)]).succeeded


def test_an_empty_answer_that_ends_properly_succeeded():
    assert read([chat(delta={}, finish_reason="stop")]).succeeded


def test_each_search_that_the_server_runs_is_progress():
    events = [typed("response.web_search_call.searching", output_index=i) for i in (0, 0, 2)]
    assert read(events).progress[:-1] == [True, False, True]


def test_a_stream_that_goes_on_after_an_error_is_still_working():
    result = read([data({"type": "tool_result", "error": "no such file"}), *[TEXT] * 3])
    assert result.progress[:-1] == [False, False, False, True]
    assert result.succeeded


def test_an_error_in_geminis_array_fails_the_reply():
    assert not read([json.dumps([gemini({"text": "a"}), ERROR], indent=2)], JSON).succeeded


@pytest.mark.parametrize("status", [400, 429, 500])
def test_the_body_of_an_error_status_is_no_progress(status):
    result = read([TEXT, TEXT], status=status)
    assert not any(result.progress)
    assert not result.succeeded


def test_events_with_no_blank_line_are_progress():
    assert read([TEXT[:-1]] * 3).progress == [False, True, True, True]


def test_bare_text_called_an_event_stream_is_progress_before_its_line_ends():
    assert read(["Once upon", " a", " ", "time"]).progress[:-1] == [True, True, False, True]


@pytest.mark.parametrize(("content_type", "piece"), [(SSE, TEXT), (NDJSON, line({"step": 1}))])
def test_a_last_event_needs_no_line_ending(content_type, piece):
    assert read([piece.rstrip()], content_type).progress == [False, True]


@pytest.mark.parametrize(
    ("content_type", "body"), [(SSE, 'data: {"cho'), (NDJSON, '{"mes'), (JSON, '{"choices": [')]
)
def test_a_body_that_is_cut_short_is_no_answer(content_type, body):
    assert not read([body], content_type).succeeded


@pytest.mark.parametrize("body", ["", "{}", "[]", "null", "da"])
def test_another_apis_small_reply_succeeded_once_it_is_complete(body):
    assert read([body], JSON).succeeded


def test_a_reply_succeeded_even_if_the_client_stops_reading_before_its_end():
    reader = ReplyReader(200, "Text/Event-Stream; charset=utf-8")
    reader.feed(TEXT.encode())
    assert reader.succeeded


@pytest.mark.parametrize(
    ("content_type", "start"),
    [(SSE, b'data: {"image": "'), (NDJSON, b'{"image": "'), (JSON, b'{"image": "')],
)
def test_a_huge_event_is_progress_before_it_ends_unless_it_is_padding(content_type, start):
    assert read([start, *[b"A" * 65536] * 20], content_type).progress[-2]
    assert not any(read([start, *[b" " * 65536] * 20], content_type).progress)


def test_a_huge_comment_is_no_progress():
    assert not any(read([": ", "A" * 2 * MEGABYTE, "\n\n"]).progress)


@pytest.mark.parametrize(
    ("content_type", "wrap"), [(SSE, data), (NDJSON, line), (AWS, lambda e: frame("event", e))]
)
def test_pings_after_a_huge_event_are_no_progress(content_type, wrap):
    events = [{"image": "A" * 2 * MEGABYTE}, {"type": "ping"}]
    assert read(map(wrap, events), content_type).progress == [True, False, False]


def test_malformed_events_are_progress():
    events = [b"\xff\xfe", b"[" * 100_000, b"9" * 5000, b'{"choices": [7], "type": []}']
    assert all(read([b"data: %b\n\n" % event for event in events]).progress[:-1])


def test_a_body_that_is_not_the_aws_stream_it_claims_to_be_is_progress():
    assert read(["Once upon a time", "there"], AWS).progress[:-1] == [True, True]


@each(TOOL_CALLS)
def test_a_requested_tool_is_named_once(content_type, piece):
    content = first_content(content_type)
    assert read([piece], content_type).tools == ("build",)
    assert read([content, (piece + content) * 2], content_type).tools == ("build",)


def test_tools_that_the_provider_runs_are_not_requested():
    events = [
        typed("content_block_start", content_block={"type": "server_tool_use", "name": "search"}),
        typed("response.output_item.done", item={"type": "mcp_call", "name": "search"}),
        typed("response.completed", response={"tools": [{"type": "function", "name": "offered"}]}),
    ]
    assert read(events).tools == ()


def test_a_failed_reply_requests_no_tool():
    assert read([call(name="build"), data(ERROR)]).tools == ()


def test_the_requested_tools_are_few_and_short_and_in_order():
    tools = read([call(name=f"{n:02}" + "x" * 500) for n in range(99)]).tools
    assert tools == tuple(f"{n:02}" + "x" * 126 for n in range(16))


@each(CONTENT, but=[JSON])
def test_a_models_stream_is_progress_in_any_request(content_type, piece):
    assert read([piece] * 3, content_type, known_only=True).progress[:3] == [True] * 3


@each(EMPTY, UNFRAMED)
def test_what_is_empty_or_has_no_messages_is_no_progress_in_another_request(content_type, piece):
    assert not any(read([piece] * 3, content_type, known_only=True).progress)


@each({JSON: TOOL_CALLS[JSON] | UNKNOWN[JSON] | {"rows": '[{"id": 1}, {"a": "b"}, {"c": "d"}]'}})
def test_a_whole_json_reply_is_no_progress_in_another_request(content_type, piece):
    assert not any(read([piece], content_type, known_only=True).progress)


WRAPPINGS = [(SSE, data), (NDJSON, line), (JSON, line), (AWS, lambda e: frame("event", e))]


@pytest.mark.parametrize("known_only", [False, True])
@pytest.mark.parametrize(("content_type", "wrap"), WRAPPINGS)
def test_new_messages_are_progress_in_any_stream(content_type, wrap, known_only):
    events = [wrap({"text": f"word{n} "}) for n in range(1200)]
    assert all(read(events, content_type, known_only=known_only).progress[1:-1])


@pytest.mark.parametrize("known_only", [False, True])
@pytest.mark.parametrize(("content_type", "wrap"), WRAPPINGS)
def test_a_repeated_status_is_no_progress_in_any_stream(content_type, wrap, known_only):
    events = [wrap({"status": "running", "seq": n}) for n in range(1200)]
    assert not any(read(events, content_type, known_only=known_only).progress[2:])


@pytest.mark.parametrize("is_open_ended", [False, True])
def test_lines_of_text_are_a_stream_only_if_the_reply_has_no_length(is_open_ended):
    result = read(["one\n", "two\n"], "text/plain", known_only=True, is_open_ended=is_open_ended)
    assert result.progress == [False, is_open_ended, False]


def test_a_stream_of_prose_needs_no_line_break():
    words = [f"word{number:05} " for number in range(40)]
    result = read([*words, " "], "text/plain", known_only=True, is_open_ended=True)
    assert result.progress[:41] == [False] * 20 + [True] * 20 + [False]


@pytest.mark.parametrize("content_type", [JSON, SSE, "application/zip"])
def test_each_megabyte_is_progress_in_another_request(content_type):
    result = read([b"x" * (MEGABYTE // 2)] * 5, content_type, known_only=True)
    assert result.progress == [False, True, False, True, False, False]


@pytest.fixture
def parsed(monkeypatch):
    """The texts that are parsed as JSON."""
    texts, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: texts.append(text) or loads(text))
    return texts


@pytest.mark.parametrize(
    ("content_type", "names"),
    [
        (
            SSE,
            ["text", "blanks and a word", "reasoning", "tool arguments", "a completion", "gemini"],
        ),
        (SSE, ["anthropic text", "anthropic thinking", "responses text", "llama.cpp"]),
        (NDJSON, ["ollama", "ollama thinking", "ollama generate"]),
        (JSON, ["gemini's array"]),
        (AWS, ["converse", "converse arguments", "nova"]),
    ],
)
def test_only_the_first_of_a_streams_deltas_is_parsed(parsed, content_type, names):
    for name in names:
        parsed.clear()
        read([CONTENT[content_type][name]] * 5, content_type)
        assert len(parsed) == 1, name


def test_a_listener_hears_every_event_however_the_body_is_split():
    events = [chat(delta={"content": f"{n}"}) for n in range(9)]
    for chunks in (events, ["".join(events)], [events[0], "".join(events[1:])]):
        heard = []
        read(chunks, listener=heard.append)
        assert [data(event) for event in heard] == events


@pytest.mark.parametrize(
    ("content_type", "start", "item", "known_only"),
    [(JSON, "[", '{"row": 1},', False), (NDJSON, "", '{"row": 1}\n', True)],
)
def test_a_download_is_not_parsed_to_its_end(parsed, content_type, start, item, known_only):
    read([start + item * 5000], content_type, known_only=known_only)
    assert len(parsed) <= 1100
