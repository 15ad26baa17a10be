"""Real llama.cpp with a real small model, from install_llama.sh, and no wiring but one call."""

import asyncio
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx2
import openai
import pytest

import stallwatch
from stallwatch import Liveness, Reason

LLAMA = Path(__file__).parents[2] / ".agents" / "llama"
LIMIT = 4


@pytest.fixture(scope="module")
def llama():
    assert (LLAMA / "installed").exists(), "run tests/agents/install_llama.sh first"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Batches of 16 tokens make it report often while it reads a prompt.
    options = f"--host 127.0.0.1 --port {port} --offline --threads 1 -np 1 -c 8192 -b 16 -ub 16"
    command = [LLAMA / "server/bin/llama-server", "-m", LLAMA / "model.gguf", *options.split()]
    with subprocess.Popen(command, env={"PATH": os.defpath}) as server:
        try:
            server.url = f"http://127.0.0.1:{port}/v1"
            while not is_ready(server.url):
                assert server.poll() is None
                time.sleep(0.1)
            yield server
        finally:
            server.kill()


def is_ready(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


@pytest.fixture
async def ask(llama):
    """Streams the model's answer to a prompt, with an ordinary client."""
    undo = stallwatch.instrument()
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=llama.url, api_key="unused", http_client=http) as client:
        create = client.chat.completions.create  # The SDK imports much on first use.

        async def ask(prompt, **options):
            messages = [{"role": "user", "content": prompt}]
            stream = await create(
                model="m", messages=messages, stream=True, temperature=0, extra_body=options
            )
            async with stream:
                async for chunk in stream:
                    yield chunk

        yield ask
    undo()


@pytest.fixture
async def supervisor(make):
    return make(real_time=True, idle_timeout=LIMIT, progress_timeout=1.25 * LIMIT)


async def test_a_healthy_reply_completes(supervisor, ask):
    async def agent():
        chunks = ask("What is the capital of France?", max_tokens=20)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    outcome = await supervisor.run(agent)
    assert outcome.ok, outcome.message
    assert "Paris" in outcome.value
    assert outcome.activity.api_call_count == 1


async def test_a_prompt_that_takes_longer_than_the_limits_is_progress(supervisor, ask):
    async def agent():
        # The prompt outlasts the wait on any machine, so the agent leaves before its end.
        prompt = " ".join(map(str, range(1700)))
        started, chunks = time.monotonic(), ask(prompt, return_progress=True, max_tokens=1)
        async for chunk in chunks:
            assert not chunk.choices[0].delta.content
            if time.monotonic() - started > 2 * LIMIT:
                await chunks.aclose()
                return chunk.prompt_progress
        return None

    outcome = await supervisor.run(agent)
    assert outcome.ok, outcome.message
    assert outcome.value["processed"] > outcome.value["cache"]


async def test_a_first_token_that_takes_longer_than_the_limits_is_waited_for(make, ask, llama):
    async def agent():
        llama.send_signal(signal.SIGSTOP)  # So that it is slow on any machine.
        asyncio.get_running_loop().call_later(2 * LIMIT, llama.send_signal, signal.SIGCONT)
        return [chunk async for chunk in ask("Hello", max_tokens=2)]

    outcome = await make(real_time=True, idle_timeout=LIMIT / 2, first_token_timeout=120).run(agent)
    assert outcome.ok, outcome.message


async def test_a_call_that_is_hedged_during_a_long_prompt_completes(make, ask, events):
    async def agent():
        prompt = " ".join(map(str, range(120)))
        return [chunk async for chunk in ask(prompt, max_tokens=2, cache_prompt=False)]

    for hedge_after in ("off", 0.5):
        outcome = await make(real_time=True, hedge_after=hedge_after).run(agent)
        assert outcome.ok, outcome.message
        print(f"hedge_after={hedge_after}: {outcome.elapsed:.1f} s")
    assert [event.winner for event in events if event.kind == "hedged"] == ["first"]


async def test_a_server_that_freezes_in_a_reply_is_idle(supervisor, ask, llama):
    frozen = asyncio.Event()

    async def agent():
        async for chunk in ask("Tell a long story.", ignore_eos=True, max_tokens=4000):
            if chunk.choices[0].delta.content and not frozen.is_set():
                llama.send_signal(signal.SIGSTOP)
                frozen.set()

    try:
        outcome = await supervisor.run(agent)
    finally:
        llama.send_signal(signal.SIGCONT)
    assert frozen.is_set()
    assert outcome.reason is Reason.IDLE
    assert outcome.liveness is Liveness.EXITED
    assert outcome.activity.api_call_count == 1


async def test_a_reply_that_repeats_for_ever_is_cut(make, ask):
    async def agent():
        # The bias leaves the model one long token to say.
        bias = [["-" * 64, 100]]
        async for _ in ask("Go on.", logit_bias=bias, ignore_eos=True, max_tokens=4000):
            pass

    outcome = await make(real_time=True, repeat_limit=10).run(agent)
    assert outcome.reason is Reason.REPETITION
