from pathlib import Path

import pytest
import yaml

from stallwatch._config import Settings, yaml_nodes
from stallwatch._core.errors import ConfigError


@pytest.fixture(autouse=True)
def _empty_gateway(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["libyaml", "python"])
def either_parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml_nodes, "_LOADER", yaml.BaseLoader)


@pytest.fixture
def load():
    """Write config.yaml and .env, from text or bytes, and load them."""

    def load(config="", dotenv=None, **arguments):
        for name, content in (("config.yaml", config), (".env", dotenv)):
            if content is not None:
                Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Settings.load("config.yaml", **arguments)

    return load


@pytest.fixture
def refusal(load):
    """The message of a load that must fail, and must carry no text marked SECRET with it."""

    def refusal(*files, **arguments):
        with pytest.raises(ConfigError) as caught:
            load(*files, **arguments)
        assert caught.value.__cause__ is None
        assert caught.value.__context__ is None
        for entry in caught.traceback:
            if entry.frame.f_globals["__name__"].startswith("stallwatch."):
                assert "SECRET" not in repr(entry.locals)
        assert "SECRET" not in str(caught.value)
        return str(caught.value)

    return refusal
