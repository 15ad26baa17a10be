import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch._core.redaction import redacted, secrets_in
from stallwatch._core.text import excerpt, inert, one_line

KEY = "made-up-value"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"for url 'https://host/v1?key={KEY}'", "for url 'https://host/v1?***'"),
        (f"see https://host/cb#{KEY}.", "see https://host/cb#***."),
        (f"wss://host?{KEY} closed", "wss://host?*** closed"),
        (f"postgres://me:{KEY}@db:5432/app", "postgres://***@db:5432/app"),
        (f"https://{KEY}@host/repo.git", "https://***@host/repo.git"),
        (f"redis://:a@{KEY}@[::1]:6379", "redis://***@[::1]:6379"),
        (f"amqp://me:a/{KEY}@host is down", "amqp://*** is down"),
        (f"cut at https://me:{KEY}", "cut at https://***"),
        (f"https://me:pw@host?to=a@b&key={KEY}", "https://***@host?***"),
        (f'["http://a/","http://me:{KEY}@b/"]', '["http://a/","http://***@b/"]'),
        (f"with url: /v1?key={KEY} (Caused by", "with url: /v1?*** (Caused by"),
        (f"'/find?q=two words&key={KEY}'", "'/find?*** words&***'"),
    ],
)
def test_a_url_loses_its_login_query_and_fragment(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"Command '['sh', '{KEY}']' died with SIGTERM", "Command 'sh ***' died with SIGTERM"),
        (f"Command 'sh a\n{KEY}' timed out after 5", "Command 'sh ***' timed out after 5"),
        (f"Command 'A={KEY} sh' timed out after 5", "Command '***' timed out after 5"),
        (f"Command '[PosixPath('/bin/sh'), '{KEY}\nnext", "Command '/bin/sh ***\nnext"),
        (f"Command '(b'sh', b'{KEY}", "Command 'sh ***"),
        (f"CalledProcessError(1, ['sh', '{KEY}'])", "CalledProcessError(1, ***"),
        (f"TimeoutExpired('sh {KEY}', 5)", "TimeoutExpired(***"),
        (f"CompletedProcess(args=['sh', '{KEY}'], returncode=1)", "CompletedProcess(args=***"),
        (f"<Popen: returncode: None args: ['sh', '{KEY}']>", "<Popen: returncode: None args: ***"),
    ],
)
def test_a_process_loses_its_arguments(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "Is it done? See repo#14, or ask me@host.",
        "http://host:8080/a@b, http://[::1]:80 and http://host: refused",
        "Is it at https://host/page?",
        "Command 'gti' not found",
        "raise CalledProcessError(retcode, process.args,",
    ],
)
def test_other_text_is_left_as_it_is(text):
    assert redacted(text) == text


@pytest.mark.parametrize(
    ("name", "value", "printed"),
    [
        ("OPENAI_API_KEY", KEY, KEY),
        ("PGPASSWORD", "hunter2", "hunter2"),
        ("npm_config__authToken", KEY, KEY),
        ("SIGNING_KEY", f"-----BEGIN-----\n{KEY}\n-----END-----", KEY),
        ("DB_PASS", "back\\slash", "back\\\\slash"),
        ("DB_PASS", "two words!", "two%20words%21"),
        ("DATABASE_URL", "postgres://me:hunter%212@db/app", "hunter!2"),
        ("ENDPOINT", f"https://host/v1?v=2&api_key={KEY}", KEY),
        ("CONNINFO", f"host=db password={KEY}", KEY),
        ("ANYTHING", "Bearer xy-0123456789abcdef", "xy-0123456789abcdef"),
    ],
)
def test_a_secret_is_known_by_its_name_its_place_or_its_look(name, value, printed):
    assert redacted(f"got {printed}.", secrets_in({name: value})) == "got ***."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", "/srv/gateway"),
        ("PATH", "/nix/store/0123456789abcdef0123/bin"),
        ("MAX_TOKENS", "4096"),
        ("TOKENIZERS_PARALLELISM", "disabled"),
        ("GIT_AUTHOR_NAME", "Somebody"),
        ("MODEL", "claude-sonnet-4-5-20250929"),
        ("BASE_URL", "https://host:8443/v1?version=2025-01-01"),
    ],
)
def test_an_ordinary_variable_has_no_secret(name, value):
    assert secrets_in({name: value}) == set()


def test_a_secret_that_the_text_ends_in_the_middle_of_is_hidden():
    assert redacted(f"sending {KEY[:-2]}", [KEY]) == "sending ***"


@pytest.mark.parametrize("shorten", [one_line, inert, excerpt])
def test_no_cut_shows_a_part_of_a_login(shorten):
    shown = {shorten(" " * blanks + f"https://{KEY}@host", 30) for blanks in range(300)}
    assert [text for text in shown if KEY[:3] in text] == []


@pytest.mark.parametrize(
    "unit", ["://", "://a:", "://@", "?", "?a", "&a", "a", "a=", "Command '", "Command '[", "'"]
)
def test_a_megabyte_of_anything_is_read_to_its_end(unit):
    """A pattern that went back over the text would take hours here."""
    text = "://" + unit * (1_000_000 // len(unit))
    secrets_in({"NAME": text})
    assert KEY not in redacted(f"{text}\nhttps://host?{KEY}")


@given(st.text(), st.dictionaries(st.sampled_from(["A", "KEY"]), st.text(st.characters())))
def test_no_text_or_environment_raises(text, environment):
    assert isinstance(redacted(text, secrets_in(environment)), str)
