"""Which requests ask a model to generate, and which of those may be sent twice.

A request is known by its body. Its path is only a hint, for a body that says too little.
"""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from stallwatch._formats.model.history import parsed
from stallwatch._formats.model.providers.base import dig, objects

# On these paths a body need not be readable. A chat platform uses none of them.
_MODEL_PATH = re.compile(
    r"""(?: /(?:chat|v1|fim|deployments/[^/]+)/completions | /v1/responses(?:/compact)?
          | /v1beta/interactions | /generate_stream
          | :(?:streamG|g)enerateContent | :(?:streamR|r)awPredict
    )$""",
    re.VERBOSE,
)
# Bedrock and SageMaker pass a model's own body on, so it may have any shape.
_HOSTED_PATH = re.compile(
    r"/(?:model/.+/(?:invoke|converse)|endpoints/.+/invocations)(?:(?:-with)?-response)?(?:-stream)?$"
)
# Other services use these too, so the body must hold a prompt.
_PROMPT_PATH = re.compile(
    r"/(?:completions?|responses|interactions|generate|infill|v1/messages|(?:api|v1|v2)/chat)$"
)
# These take a model call's body, and generate nothing.
_NO_GENERATION = re.compile(
    r"(?:[_-]tokens|:countTokens|/tokenize|/cachedContents|/api/create)(?::rawPredict)?$"
)
# Under these, a model call's body adds to something that the server keeps, or starts a job.
_STATEFUL_PATH = re.compile(
    r"(?<!/deployments)/(?:(?:conversation|thread|session|agent|assistant|job)s|chats|async)(?:/|$)"
)
_MODEL_IN_PATH = re.compile(r"/models/([^/]+):|/(?:model|deployments|endpoints)/(.+?)/[a-z/-]+$")

# A body is parsed only if one of these keys is near its start or its end.
_TELLTALE = re.compile(rb'"(?:model|messages|role|contents|prompt|inputs?|stream)"\s*:')
_NEAR = 4096
_LONGEST_NAME = 200


def _words(text: str) -> frozenset[str]:
    return frozenset(map(_plain, text.split()))


def _plain(key: object) -> str:
    """Google takes each name in two spellings."""
    return str(key).replace("_", "").lower()


_PROMPTS = _words("prompt input inputs inputText input_prefix")
_ONLY_FOR_GENERATION = _words(
    """max_tokens max_completion_tokens max_output_tokens n_predict temperature generationConfig
    inferenceConfig anthropic_version"""
)
# The fields and tools that are known to leave nothing behind. Any other may, and so is not safe.
_STATELESS = (_PROMPTS | _ONLY_FOR_GENERATION) - {"inputs"} | _words(
    """model messages contents system instructions systemInstruction suffix input_suffix images
    stream stream_options tools toolConfig tool_choice parallel_tool_calls max_tool_calls functions
    function_call web_search_options n best_of seed stop stop_sequences top_p top_k min_p echo
    frequency_penalty presence_penalty repetition_penalty repeat_penalty logit_bias logprobs
    top_logprobs reasoning reasoning_effort thinking think verbosity text response_format format
    output_config output_format modalities response_modalities response_mime_type audio prediction
    include truncation context_management store metadata requestMetadata labels user
    safety_identifier safetySettings guardrailConfig moderation service_tier speed inference_geo
    performanceConfig cache_control prompt_cache_key prompt_cache_retention prompt_cache_options
    anthropic_beta additionalModelRequestFields additionalModelResponseFieldPaths schemaVersion
    textGenerationConfig max_gen_len options keep_alive template context raw cache_prompt n_probs
    grammar json_schema return_progress timings_per_token chat_template_kwargs provider usage"""
)
_HARMLESS_TOOLS = _words(
    """function custom namespace functionDeclarations toolSpec cachePoint
    bash text_editor memory computer computer_use computer_use_preview local_shell apply_patch
    web_search web_search_preview google_search file_search tool_search"""
)
_TOOL_VERSION = re.compile(r"[_\d]+$")
_INPUTS_WITH_EFFECTS = ("mcp_approval_response", "additional_tools")


@dataclass(frozen=True, slots=True)
class ModelRequest:
    model: str | None
    is_safe_to_repeat: bool
    body: dict[str, Any] = field(repr=False, compare=False)
    """Parsed, so that nobody need parse it again. It is empty if it could not be read."""


def read_request(method: str, path: str, body: object) -> ModelRequest | None:
    """What a request asks of a model, or None if it is not known to be a model call.

    `path` has no query. `body` is JSON, parsed or not. Anything else is left unread.
    """
    path = path.removesuffix("/")
    if method.upper() != "POST" or _NO_GENERATION.search(path):
        return None
    is_hosted = _HOSTED_PATH.search(path) is not None
    is_hinted = is_hosted or _MODEL_PATH.search(path) is not None
    whole = _as_object(body, is_hinted)
    fields = _fields(whole)
    if not (is_hosted or _asks_a_model(fields, path, is_hinted)):
        return None
    model = _model(fields, path)
    # An agent's own endpoint takes messages too, and runs tools. It is not told a model's name.
    is_plain_model = bool(model) or is_hinted or "npredict" in fields
    is_stateless = _is_stateless(fields) and not _STATEFUL_PATH.search(path)
    return ModelRequest(
        model=model,
        is_safe_to_repeat=is_plain_model and _has_prompt(fields) and is_stateless,
        body=whole,
    )


def _as_object(body: object, is_hinted: bool) -> dict[str, Any]:
    if isinstance(body, str | bytes | bytearray):
        ends = [body[:_NEAR], body[-_NEAR:]]
        start, end = (e.encode(errors="replace") if isinstance(e, str) else e for e in ends)
        is_object = start.lstrip().startswith(b"{")
        if is_object and (is_hinted or _TELLTALE.search(start) or _TELLTALE.search(end)):
            body = parsed(body)
    return body if isinstance(body, dict) else {}


def _fields(body: dict[str, Any]) -> dict[str, Any]:
    return {_plain(key): value for key, value in body.items()}


def _asks_a_model(fields: dict[str, Any], path: str, is_hinted: bool) -> bool:
    has_model = isinstance(fields.get("model"), str)
    is_tuned = isinstance(fields.get("stream"), bool) or bool(_ONLY_FOR_GENERATION & fields.keys())
    if is_hinted:
        return not any(fields.values()) or has_model or is_tuned or _has_prompt(fields)
    if has_model and (is_tuned or _has_conversation(fields)):
        return True
    return _has_prompt(fields) and (is_tuned or _PROMPT_PATH.search(path) is not None)


def _has_prompt(fields: dict[str, Any]) -> bool:
    return _has_conversation(fields) or any(map(fields.get, _PROMPTS))


def _has_conversation(fields: dict[str, Any]) -> bool:
    """A chat platform's messages, such as LINE's, have no role, and there is at least one."""
    if fields.get("messages") == []:
        return True
    lists = (*map(fields.get, ("messages", "contents", "input")), dig(fields, "input", "messages"))
    return any("role" in turn or "parts" in turn for turns in lists for turn in objects(turns))


def _model(fields: dict[str, Any], path: str) -> str | None:
    name = fields.get("model")
    if not (name and isinstance(name, str)):
        found = _MODEL_IN_PATH.search(path)
        name = unquote(found[1] or found[2]) if found else ""
    return name[:_LONGEST_NAME] or None


def _is_stateless(fields: dict[str, Any]) -> bool:
    asked_for = {key for key, value in fields.items() if value not in (None, False, [])}
    if not asked_for <= _STATELESS:
        return False
    if isinstance(fields.get("prompt"), dict):  # A stored prompt may bring tools of its own.
        return False
    if any(item.get("type") in _INPUTS_WITH_EFFECTS for item in objects(fields.get("input"))):
        return False
    passed_on = fields.get("additionalmodelrequestfields")
    if isinstance(passed_on, dict) and not _is_stateless(_fields(passed_on)):
        return False
    tools = fields.get("tools") or dig(fields, "toolconfig", "tools") or []
    return isinstance(tools, list) and all(map(_is_harmless, tools))


def _is_harmless(tool: object) -> bool:
    """Whether the agent runs this tool itself, or the provider only searches with it."""
    if not isinstance(tool, dict):
        return False
    if isinstance(kind := tool.get("type"), str):
        return _plain(_TOOL_VERSION.sub("", kind)) in _HARMLESS_TOOLS
    # On Anthropic, the agent's tools need no type. Gemini and Bedrock give the kind as a key.
    return "input_schema" in tool or all(_plain(key) in _HARMLESS_TOOLS for key in tool)
