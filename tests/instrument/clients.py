"""Real clients, made as their own docs say and with nothing of stallwatch's."""

import asyncio
import functools
import importlib
import json

import pytest

PATIENCE = 100  # Longer than any test waits, so a client's own timeout never frees it.


def chat(prompt):
    return [{"role": "user", "content": prompt}]


def _agent(send, text_of, is_async):
    """An agent that takes a prompt and gives the streamed reply's text."""

    async def ask(prompt):
        return "".join([text_of(event) or "" async for event in await send(prompt)])

    return ask if is_async else lambda prompt: "".join(text_of(e) or "" for e in send(prompt))


def _close(closing, close, is_async):
    (closing.push_async_callback if is_async else closing.callback)(close)


def _openai(url, closing, is_async):
    import openai

    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", api_key="-")
    _close(closing, client.close, is_async)
    create = functools.partial(client.chat.completions.create, model="m", stream=True)
    return lambda prompt: create(messages=chat(prompt)), lambda e: e.choices[0].delta.content


def _anthropic(url, closing, is_async):
    import anthropic

    kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    client = kind(base_url=url, api_key="-")
    _close(closing, client.close, is_async)
    create = functools.partial(client.messages.create, model="m", max_tokens=9, stream=True)
    return (
        lambda prompt: create(messages=chat(prompt)),
        lambda event: event.type == "content_block_delta" and event.delta.text,
    )


async def close_litellm():
    import litellm
    from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER

    await GLOBAL_LOGGING_WORKER.stop()
    await litellm.close_litellm_async_clients()
    for client in litellm.in_memory_llm_clients_cache.cache_dict.values():
        if asyncio.iscoroutine(closed := client.close()):
            await closed
    litellm.in_memory_llm_clients_cache.flush_cache()


def _litellm(url, closing, is_async):
    import litellm

    closing.push_async_callback(close_litellm)
    create = functools.partial(
        litellm.acompletion if is_async else litellm.completion,
        model="openai/m",
        api_base=f"{url}/v1",
        api_key="-",
        stream=True,
    )
    return lambda prompt: create(messages=chat(prompt)), lambda e: e.choices[0].delta.content


def _genai(url, closing, is_async):
    from google import genai

    options = {"base_url": url, "retry_options": {"attempts": 3, "initial_delay": 0.01}}
    client = genai.Client(api_key="-", vertexai=False, http_options=options)
    closing.callback(client.close)
    closing.push_async_callback(client.aio.aclose)
    create = (client.aio if is_async else client).models.generate_content_stream
    return lambda prompt: create(model="m", contents=prompt), lambda event: event.text


def _ollama(url, closing, is_async):
    import ollama

    client = (ollama.AsyncClient if is_async else ollama.Client)(host=url)
    _close(closing, client.close, is_async)
    return lambda prompt: client.chat("m", chat(prompt), stream=True), lambda e: e.message.content


def _boto3(url, closing, is_async):
    import boto3
    from botocore.config import Config

    client = boto3.client(
        "bedrock-runtime",
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id="unused",
        aws_secret_access_key="unused",
        config=Config(read_timeout=PATIENCE),
    )
    closing.callback(client.close)

    def send(prompt):
        messages = [{"role": "user", "content": [{"text": prompt}]}]
        return client.converse_stream(modelId="m", messages=messages)["stream"]

    return send, lambda event: event.get("contentBlockDelta", {}).get("delta", {}).get("text")


SDKS = {
    "openai": _openai,
    "anthropic": _anthropic,
    "litellm": _litellm,
    "genai": _genai,
    "ollama": _ollama,
    "boto3": _boto3,
}


def sdk_agent(kind, url, closing):
    name, _, is_async = kind.partition("-")
    return _agent(*SDKS[name](url, closing, is_async), is_async)


class Http:
    """One client of an HTTP library: `requests`, `urllib3`, `aiohttp`, or as in `httpx2-async`.

    `get` and `ask` are agents. Each reads a whole body in one call, and gives its text.
    """

    def __init__(self, kind, url, closing, authority, trust, proxy=None):
        name, _, is_async = kind.partition("-")
        self.library = library = importlib.import_module(name)
        self.is_async = bool(is_async) or name == "aiohttp"
        if name == "requests":
            client = closing.enter_context(library.Session())
            options = {"verify": closing.enter_context(authority.cert_pem.tempfile())}
            options["proxies"] = {"https": proxy}
            self.errors = (library.ConnectionError, library.exceptions.ChunkedEncodingError)
        elif name == "urllib3":
            kind = functools.partial(library.ProxyManager, proxy) if proxy else library.PoolManager
            client = closing.enter_context(kind(ssl_context=trust, maxsize=10, retries=False))
            options, self.errors = {}, library.exceptions.ProtocolError
        elif name == "aiohttp":
            client = library.ClientSession(
                connector=library.TCPConnector(ssl=trust), cookie_jar=library.CookieJar(unsafe=True)
            )
            closing.push_async_callback(client.close)
            options, self.errors = {"proxy": proxy}, library.ClientConnectionError
        else:
            kind = library.AsyncClient if is_async else library.Client
            client = kind(verify=trust, timeout=PATIENCE, proxy=proxy)
            _close(closing, client.aclose if is_async else client.close, is_async)
            options, self.errors = {}, library.ReadError
        self.client = client

        def request(method, path, **more):
            response = client.request(method, url + path, **options, **more)
            return (response.data if name == "urllib3" else response.content).decode()

        async def request_async(method, path, **more):
            response = await client.request(method, url + path, **options, **more)
            return await response.text() if name == "aiohttp" else response.text

        def body(prompt):
            return {"messages": chat(prompt), "stream": True}

        async def ask_async(prompt):
            return _text(await request_async("POST", "/v1/chat/completions", json=body(prompt)))

        def ask(prompt):
            return _text(request("POST", "/v1/chat/completions", json=body(prompt)))

        self.get = functools.partial(request_async if self.is_async else request, "GET")
        self.ask = ask_async if self.is_async else ask

    async def call(self, agent, *args):
        """Call `get` or `ask` from a coroutine, in its context."""
        return await (agent(*args) if self.is_async else asyncio.to_thread(agent, *args))


def _text(body):
    events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")]
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


# One worker imports the SDKs, for these tests and those of the integrations.
in_sdk_group = pytest.mark.xdist_group("sdks")
