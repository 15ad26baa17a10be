import importlib.util
import sys

import pytest

LIBRARIES = {"agents", "httpx", "httpx2", "langchain_core", "opentelemetry", "pydantic_ai"}


@pytest.fixture
def import_without_libraries(monkeypatch):
    def load(name):
        module = f"stallwatch.integrations.{name}"
        for known in {*LIBRARIES, *sys.modules}:
            if known.partition(".")[0] in LIBRARIES:
                monkeypatch.setitem(sys.modules, known, None)
        spec = importlib.util.find_spec(module)
        fresh = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(fresh)
        return fresh

    return load


@pytest.mark.parametrize("name", ["langchain", "pydantic_ai", "openai_agents", "opentelemetry"])
def test_a_missing_library_names_the_extra(import_without_libraries, name):
    with pytest.raises(ImportError, match=rf"stallwatch\[{name.replace('_', '-')}\]"):
        import_without_libraries(name)


@pytest.mark.parametrize("name", ["http", "hermes"])
def test_one_that_is_handed_its_object_needs_no_library(import_without_libraries, name):
    assert import_without_libraries(name).__all__ == ["instrument"]
