import pytest

from tests.instrument.connections import peers
from tests.integrations.driving import ENDED, until


@pytest.fixture(autouse=True)
def _instrumented(instrumented):
    pass


@pytest.fixture
def server():
    """These tests have their own."""


@pytest.fixture
def serve(closing, authority):
    def serve(kind):
        peer = peers.SocketPeer(authority) if kind == "tls" else kind()
        closing.callback(peer.close)
        return peer

    return serve


@pytest.fixture
def blocked(inside):
    """Waits until a run has come to its next wait on a connection, or has ended."""
    return lambda run: until(lambda: inside.is_waiting_on_a_connection(run) or run.state in ENDED)
