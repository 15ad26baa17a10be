"""What to tell the person when the model's server fails: above all, whether to try again.

The server's own text stays in the log, as it may hold a key or an address.
"""

import openai

LATER = "Try again in a minute."
NO_USE = "Trying again will not help until whoever runs this gateway has fixed that."


def explain(error: BaseException | None) -> str | None:
    """None for an error that did not come from the model's server."""
    match error:
        case openai.APIConnectionError():
            return f"The model's server cannot be reached.\n{LATER}"
        case openai.APIStatusError(status_code=401 | 403):
            return f"The model's server does not accept this gateway's key.\n{NO_USE}"
        case openai.APIStatusError(status_code=402) | openai.APIError(code="insufficient_quota"):
            return f"The model's account is out of credit.\n{NO_USE}"
        case openai.APIStatusError(status_code=404):
            return f"The model's server does not know this model or address.\n{NO_USE}"
        case openai.APIStatusError(status_code=429):
            return f"The model is getting too many requests.\n{LATER}"
        case openai.APIStatusError(status_code=400 | 413 | 422):
            return (
                "The model's server refused the request, and would refuse it again.\n"
                "The chat may be too long: send a shorter message, or use /reset."
            )
        case openai.APIError():
            return f"The model's server has a problem.\n{LATER}"
    return None
