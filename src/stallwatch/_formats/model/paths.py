"""Which requests ask a model to generate."""

import fnmatch
import re

# A star stands for any text, so a leading one allows for any base URL. An ending that other
# services use too, such as "/messages", is listed only with what precedes it.
MODEL_PATHS = (
    # OpenAI, and the servers that follow it.
    "*/chat/completions",
    "*/v1/completions",
    "*/deployments/*/completions",
    "*/fim/completions",
    "/completions",
    "*/v1/responses",
    "*/openai/responses",
    "*/deployments/*/responses",
    "*/codex/responses",
    "*/serving-endpoints/responses",
    "/responses",
    "*/responses/compact",
    # Anthropic.
    "*/v1/messages",
    # Gemini and Vertex AI.
    "*:generateContent",
    "*:streamGenerateContent",
    "*:rawPredict",
    "*:streamRawPredict",
    "*/v1beta/interactions",
    "*/locations/*/interactions",
    # Bedrock and SageMaker.
    "*/model/*/invoke",
    "*/model/*/invoke-with-response-stream",
    "*/model/*/converse",
    "*/model/*/converse-stream",
    "*/endpoints/*/invocations",
    "*/endpoints/*/invocations-response-stream",
    # Ollama.
    "*/api/chat",
    "*/api/generate",
    # llama.cpp.
    "/completion",
    "/infill",
    # vLLM and Text Generation Inference.
    "/generate",
    "/generate_stream",
    # Cohere.
    "/v1/chat",
    "/v2/chat",
)
_VERTEX_TOKEN_COUNT = "/count-tokens:rawPredict"
# Webex and Vonage send a chat message with a POST to Anthropic's path.
_CHAT_DOMAINS = (".webexapis.com", ".ciscospark.com", ".nexmo.com", ".vonage.com")

# Nearly every other request is told apart by its ending alone, which is cheaper than the pattern.
_ENDINGS = tuple(path.rpartition("*")[2] for path in MODEL_PATHS)
_PATTERN = re.compile("|".join(map(fnmatch.translate, MODEL_PATHS)))


def is_model_request(method: str, path: str, host: str = "") -> bool:
    """Whether this is a POST to a model API. `path` has no query."""
    path = path.removesuffix("/")
    return (
        method.upper() == "POST"
        and path.endswith(_ENDINGS)
        and not path.endswith(_VERTEX_TOKEN_COUNT)
        and not f".{host.lower()}".endswith(_CHAT_DOMAINS)
        and _PATTERN.match(path) is not None
    )
