"""A callback that awaits gets a program's text in order, and all of it before the outcome."""

import asyncio

import pytest

from stallwatch import Command, Limits
from tests.support import hang, logged, until

COUNTING = ["sh", "-c", "for n in 1 2 3 4 5; do echo $n; sleep 0.02; done"]


@pytest.fixture
def supervisor(make):
    return make(real_time=True)


async def test_a_slow_callback_has_all_the_text_in_order_by_the_outcome(supervisor):
    async def send(text):
        await asyncio.sleep(0.3 if text.startswith("1") else 0.01)
        sent.append(text)

    sent = []
    await supervisor.run(Command(COUNTING, on_output=send))
    assert "".join(sent) == "1\n2\n3\n4\n5\n"


async def test_a_callback_that_fails_still_gets_the_rest(supervisor, logs):
    async def send(text):
        sent.append(text)
        raise ConnectionError

    sent = []
    assert (await supervisor.run(Command(COUNTING, on_output=send))).ok
    assert "".join(sent) == "1\n2\n3\n4\n5\n"


async def test_a_callback_that_hangs_is_cancelled_and_the_loss_is_logged(supervisor, logs):
    async def send(text):
        await released.wait()
        sent.append(text)

    sent, released = [], asyncio.Event()
    limits = Limits(interrupt_grace=0, terminate_grace=0, kill_wait=0)
    outcome = await supervisor.run(Command(COUNTING, on_output=send), limits=limits)
    released.set()
    await asyncio.sleep(0.05)
    assert outcome.value.text == "1\n2\n3\n4\n5\n"
    assert sent == []
    assert [entry["run_id"] for entry in logged(logs, "output_dropped")] == [outcome.run_id]


@pytest.mark.parametrize("selectable", [True, False], ids=["on the loop", "in threads"])
async def test_a_slow_callback_slows_the_program_and_loses_nothing(supervisor, inside, selectable):
    async def send(text):
        sizes.append(len(text))
        await asyncio.sleep(0.2)

    if not selectable:
        inside.do_without("selectable pipes")
    sizes = []
    await supervisor.run(Command(["head", "-c", "20000000", "/dev/zero"], on_output=send))
    assert sum(sizes) == 20_000_000
    assert max(sizes) < 6_000_000


async def test_a_program_that_a_hung_callback_holds_back_is_waiting_and_not_idle(make, clock):
    command = Command(["yes"], on_output=lambda _: hang())
    run = make(interrupt_grace=0).start(command)
    await until(lambda: 'waiting for "on_output"' in run.summary)
    await clock.advance("5h")
    outcome = await run.wait()
    assert outcome.reason == "wait"
    assert outcome.liveness == "exited"


async def test_a_callback_can_cancel_its_own_run_and_go_on(supervisor, logs):
    async def send(text):
        done.set_result(await supervisor.cancel("a"))

    done = asyncio.get_running_loop().create_future()
    await supervisor.run(Command(["sh", "-c", "echo 1; sleep 99"], on_output=send), session="a")
    assert await done is True
    assert logged(logs, "output_dropped") == []
