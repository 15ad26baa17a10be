"""LangGraph: await `reply` in place of `graph.ainvoke`. STALLWATCH_* variables set the limits."""

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig

from stallwatch import Supervisor, instrument

instrument()
supervisor = Supervisor(messages={"retry_hint": "Send your message again to retry."})


async def reply(graph: Runnable, message: object, config: RunnableConfig) -> object:
    """The graph's state, or one with a message that says why the turn has no answer."""
    chat = str(config["configurable"]["thread_id"])
    outcome = await supervisor.run(graph.ainvoke, message, config, session=chat)
    return outcome.value if outcome.ok else {"messages": [AIMessage(outcome.message)]}
