import re

import pytest

from stallwatch._formats.model import is_model_request
from stallwatch._formats.model.paths import MODEL_PATHS
from tests.support import ROOT

VERTEX = "/v1/projects/p/locations/global/publishers"


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1/chat/completions/",
        "/api/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/responses",
        "/v1/responses/compact",
        "/openai/deployments/d/chat/completions",
        "/openai/deployments/d/completions",
        "/openai/responses",
        "/v1/messages",
        "/anthropic/v1/messages",
        f"{VERTEX}/anthropic/models/claude@1:streamRawPredict",
        f"{VERTEX}/anthropic/models/claude@1:rawPredict",
        f"{VERTEX}/google/models/gemini:generateContent",
        "/v1beta/models/gemini:streamGenerateContent",
        "/model/anthropic.claude-v1%3A0/invoke",
        "/model/arn:aws:bedrock:us-east-1:1:inference-profile/us.m/converse-stream",
        "/model/m/converse",
        "/model/m/invoke-with-response-stream",
        "/api/chat",
        "/ollama/api/generate",
        "/completion",
    ],
)
def test_a_post_that_generates_is_a_model_request(path):
    assert is_model_request("POST", path)
    assert not is_model_request("GET", path)


@pytest.mark.parametrize(
    "path",
    [
        "",
        "/",
        "/v1/messages/count_tokens",
        "/v1/messages/batches",
        f"{VERTEX}/anthropic/models/count-tokens:rawPredict",
        "/v1beta/models/gemini:countTokens",
        "/model/m/count-tokens",
        "/guardrail-checks/invoke",
        "/v1/responses/input_tokens",
        "/v1/responses/resp_1/cancel",
        "/v1/chat/completions/chatcmpl-1",
        "/v1/files",
        "/v1/threads/t/messages",
        "/api/v10/channels/1/messages",
        "/api/v10/channels/1/typing",
        "/2010-04-01/Accounts/AC1/Messages.json",
        "/v21.0/1/messages",
        "/v1/spaces/s/messages",
        "/api/chat.postMessage",
        "/bot1:a/sendChatAction",
        "/v3/surveys/1/responses",
        "/tasks/1/completion",
        "/reports/generate",
    ],
)
def test_any_other_post_is_not(path):
    assert not is_model_request("POST", path)


def test_the_docs_list_every_path():
    page = (ROOT / "docs" / "model-replies.md").read_text()
    rows = "".join(re.findall(r"^\|.*", page, re.MULTILINE))
    assert re.findall(r"`(\*?/[^`]+|\*:\w+)`", rows) == list(MODEL_PATHS)


@pytest.mark.parametrize("host", ["webexapis.com", "API.nexmo.com", "api-eu.vonage.com"])
def test_a_chat_services_message_is_no_model_request(host):
    assert not is_model_request("POST", "/v1/messages", host)


@pytest.mark.parametrize("host", ["api.anthropic.com", "localhost", "notvonage.com"])
def test_anthropics_path_is_a_model_request_on_any_other_host(host):
    assert is_model_request("POST", "/v1/messages", host)
