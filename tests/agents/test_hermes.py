"""Real hermes-agent, from `make test-agents`, against the example model server.

One `AIAgent` plays all the scenarios of hermes_gateway.py in turn, as it would in a gateway.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from examples.model_server import REPLY

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".agents" / "hermes" / "bin" / "python"
STALLS = ["hang", "silent", "pings"]
STOPS = [
    *STALLS,
    "hung_tool",
    "hung_subagent",
    "tool_after_interrupt",
    "interrupt_after_turn",
    "interrupt_as_turn_ends",
]
SCENARIOS = [
    "slow",
    *STOPS,
    "real_time",
    "callbacks",
    "unshown_text",
    "question",
    "approval",
    "outside",
    "snippet",
    "think_tags",
    "subagent",
    "background_subagent",
    "loops",
    "whole_process",
]
OFFLINE = """\
model: {context_length: 128000}
agent: {environment_probe: false}
security: {tirith_enabled: false, allow_lazy_installs: false}
model_catalog: {enabled: false}
approvals: {mode: manual}
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    assert PYTHON.exists(), "`make test-agents` installs hermes-agent"
    home = tmp_path_factory.mktemp("hermes")
    (home / "config.yaml").write_text(OFFLINE)
    env = {"PATH": os.defpath, "HOME": home, "HERMES_HOME": home, "PYTHONPATH": ROOT}
    command = [PYTHON, Path(__file__).with_name("hermes_gateway.py"), "seen.json", *SCENARIOS]
    gateway = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
    assert gateway.returncode == 0, gateway.stderr
    return json.loads((home / "seen.json").read_text())


@pytest.fixture(params=["integration", "whole_process"])
def either(seen, request):
    return seen if request.param == "integration" else seen["whole_process"]


def test_reasoning_in_think_tags_is_progress(either):
    assert either["think_tags"]["value"] == "done."
    assert either["think_tags"]["elapsed"] > 9 * 600


def test_a_subagents_work_is_its_parents_progress(either):
    assert either["subagent"]["value"] == REPLY
    assert either["subagent"]["elapsed"] > 15 * 600


def test_a_hung_subagent_is_stopped_with_its_parent(seen):
    outcome = seen["hung_subagent"]
    assert outcome["tool"] == "delegate_task"
    assert "tool search" in outcome["tools"]
    assert outcome["liveness"] == "exited"


def test_a_background_subagent_is_not_heard_and_outlives_the_run(either):
    assert either["background_subagent"]["tool"] is None
    assert either["background_subagent"]["later_requests"] == 1


@pytest.mark.parametrize("stall", ["hang", "hung_tool"])
def test_instrument_alone_stops_a_turn_and_leaves_the_agent_usable(seen, stall):
    outcome = seen["whole_process"][stall]
    assert outcome["state"] == "timed_out"
    assert outcome["liveness"] == "exited"
    assert outcome["later_requests"] == 0
    assert outcome["next"]["value"] == REPLY


def test_a_stalled_tool_is_cut_and_the_model_is_told(seen):
    outcome = seen["whole_process"]["cut_tool"]
    assert outcome["value"] == REPLY
    assert "stalled" in json.loads(outcome["results"][0])["error"]


def test_a_cut_does_not_reach_the_next_tool(seen):
    assert seen["whole_process"]["cut_tool"]["interrupted"] == {"hung": True, "next": False}


def test_a_cut_spares_a_tool_that_is_at_work_beside_it(seen):
    outcome = seen["whole_process"]["cut_beside_another"]
    assert outcome["interrupted"] == {"hung": True, "busy": False}
    assert ["stalled" in result for result in outcome["results"]] == [True, False]


def test_a_cut_does_not_clear_a_stop(seen):
    outcome = seen["whole_process"]["stop_during_cut"]
    assert (outcome["flags"], outcome["later_requests"]) == ([True], 0)
    assert outcome["next"]["value"] == REPLY


@pytest.mark.parametrize("loop", ["read", "search", "failure"])
def test_a_loop_is_stopped_though_hermes_numbers_its_results(seen, loop):
    assert seen["loops"][loop]["reason"] == "repetition"


def test_instrument_changes_no_request(seen):
    assert seen["whole_process"]["request"] == seen["whole_process"]["plain_request"]


def test_instrument_beside_the_block_counts_everything_once(seen):
    outcome = seen["whole_process"]["with_block"]
    assert outcome["tools"] == ["tool search"]
    assert outcome["api_calls"] == 2
    assert outcome["restored"]


def test_after_undo_a_turn_is_not_heard(seen):
    assert seen["whole_process"]["undone"]["tools"] == []


def test_a_slow_healthy_stream_completes(seen):
    assert seen["slow"]["value"] == "1 2 3 4 5 6 7 8 9 done."
    assert seen["slow"]["elapsed"] > 9 * 600


@pytest.mark.parametrize("stall", STALLS)
def test_a_hung_stream_is_stopped_though_hermes_touches_itself(seen, stall):
    outcome = seen[stall]
    assert (outcome["reason"], outcome["liveness"]) == ("progress", "exited")
    assert outcome["later_requests"] == 0
    assert "iteration 1/" in outcome["message"]


def test_between_its_touches_a_hung_stream_is_idle(seen):
    assert (seen["real_time"]["reason"], seen["real_time"]["liveness"]) == ("idle", "exited")


def test_a_hung_tool_is_named(seen):
    outcome = seen["hung_tool"]
    assert (outcome["state"], outcome["tool"]) == ("timed_out", "search")


def test_no_tool_starts_after_the_interrupt(seen):
    outcome = seen["tool_after_interrupt"]
    assert (outcome["state"], outcome["searches"]) == ("cancelled", 0)


@pytest.mark.parametrize("stop", STOPS)
def test_the_next_turn_works(seen, stop):
    assert seen[stop]["next"]["value"] == REPLY


def test_the_gateways_callbacks_are_called_and_restored(seen):
    heard = seen["callbacks"]["heard"]
    assert "".join(text or "" for [text] in heard["stream_delta"]).strip() == REPLY
    assert [step[0] for step in heard["step"]] == [1, 2]
    assert [call[1] for call in heard["tool_start"] + heard["tool_complete"]] == ["search"] * 2
    assert seen["callbacks"]["restored"]


def test_text_that_only_stallwatch_saw_is_not_taken_as_shown(seen):
    assert seen["unshown_text"] == {"taken_as_shown": ""}


def test_waiting_for_a_persons_answer_is_not_a_stall(seen):
    assert seen["question"]["value"] == "yes"


def test_waiting_for_approval_is_not_a_stall(seen):
    assert (seen["approval"]["value"], seen["approval"]["approved"]) == (REPLY, True)


def test_outside_a_run_the_agent_is_untouched(seen):
    assert seen["outside"]["untouched"]


def test_the_documented_snippet_works(seen):
    assert seen["snippet"]["value"] == REPLY
