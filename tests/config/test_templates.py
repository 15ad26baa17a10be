"""Where a gateway's own words come from, and what is said when they are wrong."""

import pytest

from stallwatch import ConfigError, Settings, Supervisor
from tests.support import answer, hang, logged


async def cancelled(supervisor, **options):
    run = supervisor.start(hang, **options)
    run.cancel()
    return (await run.wait()).message


@pytest.fixture
def file(tmp_path):
    def file(text):
        (path := tmp_path / "words.yaml").write_bytes(
            text if type(text) is bytes else text.encode()
        )
        return path

    return file


async def test_a_run_comes_before_the_supervisor_which_comes_before_the_setting(file):
    settings = Settings(message_file=file("ended_requested: setting"))
    async with Supervisor(settings, messages={"ended_requested": "supervisor"}) as supervisor:
        assert await cancelled(supervisor, messages={"ended_requested": "run"}) == "run"
        assert await cancelled(supervisor, messages={"ended_busy": "run"}) == "supervisor"
    async with Supervisor(settings, messages={"ended_busy": "supervisor"}) as supervisor:
        assert await cancelled(supervisor) == "setting"


async def test_a_relative_message_file_is_beside_the_config_file(make, file, tmp_path):
    file("ended_requested: Abgebrochen")
    (folder := tmp_path / "etc").mkdir()
    (folder / "config.yaml").write_text("agent: {message_file: ../words.yaml}")
    assert await cancelled(make(Settings.load(folder / "config.yaml"))) == "Abgebrochen"


async def test_a_run_reads_its_file_as_it_is_now(supervisor, file):
    for word in ("eins", "zwei"):
        assert await cancelled(supervisor, messages=file(f"ended_requested: {word}")) == word


@pytest.mark.parametrize("text", ["", "ended_requested:", "ended_busy: x"])
async def test_what_a_file_leaves_out_stays_english(supervisor, file, text):
    assert await cancelled(supervisor, messages=file(text)) == "The request was cancelled."


async def test_a_key_that_is_written_twice_gets_a_warning(supervisor, file, logs):
    twice = file("ended_requested: a\nended_requested: b")
    assert await cancelled(supervisor, messages=twice) == "b"
    assert logged(logs, "config.duplicate")[0]["ignored_line"] == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            "\nended_idel: x",
            "line 2: no message has the key 'ended_idel'; did you mean ended_idle?",
        ),
        ("password: SECRET", "line 1: no message has the key 'password'; `stallwatch messages`"),
        ("ended_idle: a {limt}", "line 1: ended_idle has no placeholder '{limt}'; it has {limit}"),
        ("ended_idle: {limit}", "line 1: ended_idle must be text (in YAML, put it in quotes)"),
        ("ended_idle: ''", "line 1: ended_idle is a whole message"),
        ("- a", "line 1: the file is a list"),
        ("a: 'b", "line 1: not valid YAML"),
        ("ended_idle: Größe".encode("cp1252"), "line 1: the text is not UTF-8"),
        pytest.param("#" * 1_000_001, "limit of 1 MB", id="large"),
    ],
)
def test_a_mistake_in_a_file_is_refused_with_its_line(file, text, problem):
    with pytest.raises(ConfigError) as refusal:
        Settings(message_file=file(text))
    assert problem in str(refusal.value)
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize(
    "template",
    ["{limit.__class__}", "{limit[0]}", "{limit!r}", "{limit:>9}", "{0}", "{}", "{", "}", "{tool}"],
)
def test_a_placeholder_is_one_of_its_keys_plain_names(template):
    with pytest.raises(ConfigError, match="ended_idle has no placeholder"):
        Supervisor(messages={"ended_idle": template})


async def test_a_run_with_wrong_messages_disturbs_nothing(supervisor):
    first = supervisor.start(hang, session="a")
    with pytest.raises(ConfigError, match="no message has the key"):
        supervisor.start(answer, session="a", if_busy="replace", messages={"nothing": ""})
    with pytest.raises(TypeError, match="a mapping or a path"):
        await supervisor.run(answer, messages=5)
    assert supervisor.runs() == [first]
