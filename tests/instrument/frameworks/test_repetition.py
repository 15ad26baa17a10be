"""A step counts once, whichever of a framework and its requests see it."""

import pytest

from stallwatch import current
from tests.integrations import frameworks

pytestmark = pytest.mark.xdist_group("sdks")


@pytest.mark.parametrize("reports_too", [False, True])
@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "openai_agents"])
async def test_a_frameworks_step_counts_once(make, instrumented, server, framework, reports_too):
    import openai

    async def search() -> str:
        """Search the web."""
        if reports_too:
            current().tool_result("search", {}, "found")
        return "found"

    async with openai.AsyncOpenAI(base_url=server.base_url, api_key="-") as client:
        ask = getattr(frameworks, framework)(client, search, False, wired=False)
        outcome = await make(repeat_limit=9).run(ask, "model:tool=search {} " * 4)
    assert outcome.ok
    assert outcome.activity.repeats == 3
