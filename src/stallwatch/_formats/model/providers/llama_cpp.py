"""llama.cpp's own `/completion`, and the counts that it adds to OpenAI's formats."""

from stallwatch._formats.model.providers.base import Event, Meaning, content_of, dig, text_after

_TEXT = text_after(rb'"content')


def read(kind: str, event: Event) -> Meaning | None:
    if not isinstance(event.get("stop"), bool) or "content" not in event:
        return None
    return Meaning(
        content=content_of(event["content"]),
        ended=event["stop"],
        counts={"tokens": event.get("tokens_predicted"), **counts(event)},
        shortcut=_TEXT,
    )


def counts(event: Event) -> dict[str, object]:
    """How far the server has got. The part of the prompt that was in its cache took no work."""
    read, cached = (dig(event, "prompt_progress", key) for key in ("processed", "cache"))
    return {
        "prompt": read - cached if isinstance(read, int) and isinstance(cached, int) else read,
        "predicted": dig(event, "timings", "predicted_n"),
    }
