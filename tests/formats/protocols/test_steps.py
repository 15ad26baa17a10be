"""What tells one of a program's tool calls from another."""

from stallwatch._formats.protocols.events import ToolData
from tests.formats.protocols.test_codex import notified
from tests.formats.protocols.test_parsers import feed, part, prompted, update


def step(protocol, *lines):
    """The arguments and the result."""
    found = ({}, {})
    for event in feed(prompted(protocol), *lines):
        if isinstance(event, ToolData):
            found[event.is_result].update(event.parts)
    return found


def acp_call(title, **ending):
    start = update("tool_call", toolCallId="c", kind="execute", title=title)
    return step(
        "acp", start, update("tool_call_update", toolCallId="c", status="completed", **ending)
    )


def test_acp_calls_that_differ_only_in_their_titles_have_other_arguments():
    assert acp_call("mkdir a", content=[])[0] != acp_call("mkdir b", content=[])[0]


def test_acp_calls_with_one_title_and_result_are_equal():
    assert acp_call("mkdir a", content=[]) == acp_call("mkdir a", content=[])


def test_an_acp_call_with_nothing_but_a_title_cannot_be_compared():
    assert acp_call("Reading a file") == ({}, {})


def pi_call(output, seconds):
    result = {"content": [{"text": output}], "structuredContent": {"wall_time_seconds": seconds}}
    return step("pi", {"type": "tool_execution_end", "toolCallId": "c", "result": result})


def test_the_time_that_a_pi_command_took_makes_no_difference():
    assert pi_call("a", 0.1) == pi_call("a", 0.2)


def test_the_output_of_a_pi_command_does():
    assert pi_call("a", 0.1) != pi_call("b", 0.1)


def test_a_codex_search_has_its_query_and_its_results():
    item = {"type": "webSearch", "id": "c", "query": "news", "results": ["a"]}
    lines = [notified(f"item/{stage}", item=item) for stage in ("started", "completed")]
    assert step("codex", *lines) == ({"query": "news"}, {"results": ["a"]})


def test_an_opencode_tool_has_its_input_and_its_output():
    line = part("tool_use", callID="c", state={"input": "a", "output": "b"})
    assert step("opencode", line) == ({"input": "a"}, {"output": "b"})
