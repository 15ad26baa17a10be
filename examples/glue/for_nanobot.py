"""nanobot-ai 0.5: import this before the gateway starts. STALLWATCH_* variables set the limits."""

from nanobot.agent.loop import AgentLoop, InboundMessage, OutboundMessage

from stallwatch import RunError, Supervisor, instrument


async def supervised(loop: AgentLoop, msg: InboundMessage, pending: object) -> None:
    if msg.content.lower().startswith("/new"):  # It cancels each task of the chat but its own.
        await dispatch(loop, msg, pending)
    elif not (outcome := await supervisor.run(dispatch, loop, msg, pending)).ok:
        loop._automation_turns.complete(msg, error=RunError(outcome))  # The scheduler may wait.
        to = loop.turn_delivery_factory.input_route(msg, msg.session_key)
        reply = OutboundMessage(to.channel, to.chat_id, outcome.message, metadata=to.metadata)
        await loop.bus.publish_outbound(reply)


instrument()
supervisor = Supervisor(messages={"retry_hint": "Send it again, or use /new to start afresh."})
dispatch, AgentLoop._dispatch_one = AgentLoop._dispatch_one, supervised
