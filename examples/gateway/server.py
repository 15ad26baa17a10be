"""The web server: the page, its socket, and a shutdown that tells the open chats."""

import asyncio
import logging
import socket
from collections.abc import Collection
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from stallwatch import Supervisor

from .agent import Agent
from .chat import Chat

PAGE = Path(__file__).with_name("index.html")
log = logging.getLogger("gateway")


class Gateway(uvicorn.Server):
    def __init__(
        self, supervisor: Supervisor, agent: Agent, origins: Collection[str], drain: float
    ) -> None:
        self.supervisor = supervisor
        self.agent = agent
        self.origins = origins
        self.drain = drain
        self.chats: set[Chat] = set()
        app = Starlette(routes=[Route("/", self.page), WebSocketRoute("/chat", self.chat)])
        super().__init__(
            uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=2)
        )

    async def page(self, request: Request) -> FileResponse:
        return FileResponse(PAGE, headers={"Content-Security-Policy": "frame-ancestors 'none'"})

    async def chat(self, websocket: WebSocket) -> None:
        # A browser lets any site open a WebSocket to loopback, but says which site it is. The
        # list is fixed, not taken from the Host header, which that site's own DNS could choose.
        origin = websocket.headers.get("origin")
        if origin is not None and origin not in self.origins:
            log.warning("Refused a page at %r. --origin allows one.", origin)
            await websocket.close()
            return
        await websocket.accept()
        chat = Chat(websocket, self.supervisor, self.agent)
        self.chats.add(chat)
        try:
            await chat.serve()
        finally:
            self.chats.remove(chat)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Runs on Ctrl-C or SIGTERM. A lifespan handler would run after the sockets had closed."""
        for chat in self.chats:
            chat.spawn(chat.send("notice", "The gateway is shutting down."))
        await self.supervisor.shutdown(drain=self.drain)
        if last_words := [task for chat in self.chats for task in chat.tasks]:
            await asyncio.wait(last_words, timeout=1)
        await super().shutdown(sockets)
        await self.agent.client.close()
