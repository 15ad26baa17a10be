"""What is gRPC's own: messages in protobuf, errors, and calls after a stop."""

import pytest

from tests.instrument.connections import peers
from tests.instrument.connections.steps import SOON, in_grpc_group, tell
from tests.support import ending

pytestmark = in_grpc_group


@pytest.fixture
def peer(serve):
    return serve(peers.GrpcPeer)


@pytest.fixture
def channel(peer, closing):
    import grpc

    return closing.enter_context(grpc.insecure_channel(peer.target))


@pytest.mark.parametrize("says", ["news", "a count", "nothing"])
async def test_a_protobuf_message_is_judged_by_its_fields(bench, peer, channel, says):
    from google.protobuf.type_pb2 import Field

    def message(number):
        fields = {"news": {"name": f"page {number}"}, "a count": {"number": number + 1}}
        return Field(**fields.get(says, {})).SerializeToString()

    stream = channel.unary_stream("/t/Stream", response_deserializer=Field.FromString)
    run = bench.start(lambda: list(stream(b"")), limits=SOON)
    await bench.reach(run, lambda: peer.questions)
    for number in range(6):
        await tell(bench, run, peer, message(number), is_progress=says == "news")
    run.cancel()
    expected = "requested" if says == "news" else "progress"
    assert ending(await bench.outcome(run))[1] == expected


async def test_an_error_is_the_same_in_a_run(bench, channel):
    import grpc

    def ask():
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/t/Missing")(b"")
        return type(caught.value), caught.value.code()

    assert (await bench.run(ask)).value == ask()


async def test_a_stopped_agent_cleans_up_but_asks_no_model(bench, peer, channel, gate):
    echo = channel.unary_unary("/t/Echo", request_serializer=lambda each: repr(each).encode())

    def agent():
        gate.block_here()
        echo("save")
        echo({"model": "m", "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]})

    run = bench.start(agent)
    await bench.reach(run, gate.reached.is_set)
    run.cancel()
    gate.open()
    await bench.outcome(run)
    assert peer.questions == [b"'save'"]
