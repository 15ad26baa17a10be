"""WebSockets, gRPC, and the sockets and asyncio streams that no other hook covers."""
