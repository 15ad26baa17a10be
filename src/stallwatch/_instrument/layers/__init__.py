"""The layers that `instrument()` hooks.

A layer is a module here with a function `install(module, patches)`. It is imported and called
once the library's `module` has been imported, and again each time that `instrument()` follows an
undo. It makes every change through `patches`. If it raises, as for a version that lacks what it
needs, those changes are undone and the library is left alone.

A hook passes straight through outside a run, and does its own work under `contain_faults`.
"""

# The module to wait for, and the name of the layer that hooks it.
LAYERS: dict[str, str] = {
    "anyio._backends._asyncio": "anyio",
    "asyncio.subprocess": "processes",
    "concurrent.futures.thread": "jobs",
    "subprocess": "processes",
    "threading": "threads",
    "aiohttp": "aiohttp",
    "httpx": "httpx",
    "httpx2": "httpx",
    "urllib3": "urllib3",
    "agent.conversation_loop": "hermes",
    "tools.async_delegation": "hermes",
    "agents.run": "openai_agents",
    "claude_agent_sdk._internal.query": "claude_agent_sdk",
    "claude_agent_sdk._internal.transport.subprocess_cli": "claude_agent_sdk",
    "langchain_core.callbacks.manager": "langchain",
    "langchain_core.tools.base": "langchain_tools",
    "langgraph.runtime": "langgraph",
    "mcp.client.session": "mcp",
    "mcp.shared.jsonrpc_dispatcher": "mcp_transport",
    "pydantic_ai": "pydantic_ai",
}
