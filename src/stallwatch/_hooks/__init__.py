"""One hook for each outside library: what `instrument()` patches, and any integration.

A hook uses `Tracker`, `Span`, `_formats` and `_patching`, and nothing else of ours. It has a
function `install(module, patches)`, which is called once the library's `module` has been imported,
and again each time that `instrument()` follows an undo. It makes every change through `patches`. If
it raises, as for a version that lacks what it needs, the library is left alone.

A hook passes straight through outside a run, and does its own work under `contain_faults`.
"""

# The module to wait for, and the names of its hooks.
HOOKS: dict[str, str] = {
    "anyio._backends._asyncio": "threads",
    "concurrent.futures.thread": "threads",
    "concurrent.futures.process": "threads",
    "threading": "threads",
    "anyio.streams.memory": "tasks",
    "asyncio": "tasks",
    "queue": "tasks",
    "uvloop": "tasks threads",
    "importlib": "imports",
    "asyncio.subprocess": "processes",
    "subprocess": "processes",
    "aiohttp": "http.aiohttp",
    "http.client": "http.http_client",
    "httpx": "http.httpx",
    "httpx2": "http.httpx",
    "urllib3": "http.urllib3",
    "aiohttp.client_ws": "connections.aiohttp",
    "grpc._channel": "connections.grpc",
    "grpc.aio._channel": "connections.grpc",
    "websockets.asyncio.client": "connections.websockets",
    "websockets.legacy.client": "connections.websockets",
    "websockets.sync.client": "connections.websockets",
    "asyncio.streams": "connections.streams",
    "socket": "connections.sockets",
    "ssl": "connections.sockets",
    "agent.conversation_loop": "hermes",
    "tools.approval": "hermes",
    "tools.async_delegation": "hermes",
    "agents.run": "openai_agents",
    "claude_agent_sdk.client": "claude_agent_sdk",
    "claude_agent_sdk._internal.query": "claude_agent_sdk",
    "claude_agent_sdk._internal.transport.subprocess_cli": "claude_agent_sdk",
    "langchain_core.callbacks.manager": "langchain",
    "langchain_core.tools.base": "langchain",
    "langchain_core.tools.simple": "langchain",
    "langchain_core.tools.structured": "langchain",
    "langchain_core.language_models.chat_models": "langchain",
    "langgraph.prebuilt.chat_agent_executor": "langchain",
    "langgraph.runtime": "langgraph",
    "mcp.client.session": "mcp",
    "mcp.shared.jsonrpc_dispatcher": "mcp",
    "pydantic_ai": "pydantic_ai",
    # These have no hook. They are in the older versions that lack the modules above.
    "langgraph.pregel": "",
    "run_agent": "",
    "websockets.legacy": "",
}

# For each top-level package above, its distribution and the oldest version of it that is heard.
# An older one is left alone, and logged.
OLDEST: dict[str, tuple[str, str]] = {
    "aiohttp": ("aiohttp", "3.8.3"),
    "anyio": ("anyio", "4.9"),
    "grpc": ("grpcio", "1.63"),
    "httpx": ("httpx", "0.23.1"),
    "httpx2": ("httpx2", "2.0"),
    "urllib3": ("urllib3", "2.0.2"),
    "uvloop": ("uvloop", "0.17"),
    "websockets": ("websockets", "15.0"),
    "agents": ("openai-agents", "0.10.4"),
    "claude_agent_sdk": ("claude-agent-sdk", "0.0.23"),
    "langchain_core": ("langchain-core", "0.3"),
    "langgraph": ("langgraph", "0.6"),
    "mcp": ("mcp", "1.12.3"),  # The server of an older one dies when a call is cancelled.
    "pydantic_ai": ("pydantic-ai-slim", "2.16"),
    **dict.fromkeys(["agent", "run_agent", "tools"], ("hermes-agent", "0.15")),
}
