import pytest

from stallwatch._store import open_store
from tests.store.redis_server import RedisServer
from tests.store.support import Owner, RedisBackend, SqliteBackend


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("shared")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def kind(request):
    return request.param


@pytest.fixture
async def backend(kind, request, tmp_path, monkeypatch):
    if kind == "sqlite":
        backend = SqliteBackend(tmp_path, monkeypatch)
    else:
        backend = RedisBackend(request.getfixturevalue("shared_redis"), monkeypatch)
    yield backend
    await backend.close()


@pytest.fixture
def store(backend):
    return backend.open()


@pytest.fixture
def owners(backend):
    """Three owners, each with connections of its own."""
    return [Owner(backend.open(), name) for name in ("ann", "bob", "cat")]


@pytest.fixture
async def connect():
    """Opens stores on the real clock, and closes them afterwards."""
    opened = []

    def connect(location, prefix="test"):
        opened.append(open_store(str(location), prefix))
        return opened[-1]

    yield connect
    for store in opened:
        await store.records.close()
        await store.leases.close()
