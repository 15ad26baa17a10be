"""Which requests ask a model to generate."""

import re

# How the paths end. A base URL may put anything before that, and `*` stands for any text.
# An ending that other services also use, such as "/messages", is listed only with what precedes it.
MODEL_PATHS = (
    "/chat/completions",
    "/v1/completions",
    "/deployments/*/completions",
    "/v1/responses",
    "/openai/responses",
    "/v1/messages",
    ":generateContent",
    ":streamGenerateContent",
    ":rawPredict",
    ":streamRawPredict",
    "/api/chat",
    "/api/generate",
    "/model/*/invoke",
    "/model/*/invoke-with-response-stream",
    "/model/*/converse",
    "/model/*/converse-stream",
    "/completion",
)
_ENDINGS = tuple(path.rpartition("*")[2] for path in MODEL_PATHS)
_ANY_PATH = "|".join(re.escape(path).replace(r"\*", ".+") for path in MODEL_PATHS)
_PATTERN = re.compile(f"(?:{_ANY_PATH})$")


def is_model_request(method: str, path: str) -> bool:
    """Whether this is a POST to a model API. `path` has no query."""
    return path.endswith(_ENDINGS) and method.upper() == "POST" and bool(_PATTERN.search(path))
