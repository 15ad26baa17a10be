"""The events of Gemini's Interactions API, which have an `event_type` in place of a `type`."""

from stallwatch._formats.model.providers.base import Event, Meaning, content_of, dig


def read(kind: str, event: Event) -> Meaning | None:
    match event.get("event_type"):
        case "step.start":
            step = event.get("step")
            tools = [dig(step, "name")] if dig(step, "type") == "function_call" else []
            in_block = dig(step, "type") != "model_output"
            return Meaning(content=content_of(step), tools=tools, in_block=in_block)
        case "step.delta":
            return Meaning(content=content_of(event.get("delta")))
        case "step.stop":
            return Meaning(in_block=False)
        case "interaction.created" | "interaction.status_update":
            return Meaning()
        case "interaction.completed":
            return Meaning(ended=True)
    return None
