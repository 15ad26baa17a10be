"""A callback that awaits gets a program's text in order, and all of it before the outcome."""

import asyncio

import pytest

from stallwatch import Command, Limits
from tests.support import hang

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


async def test_a_callback_that_hangs_is_given_up_on_and_not_called_again(supervisor):
    async def send(text):
        sent.append(text)
        await released.wait()

    sent, released = [], asyncio.Event()
    command = Command(COUNTING, on_output=send)
    outcome = await supervisor.run(command, limits=Limits(interrupt_grace=0))
    released.set()
    await asyncio.sleep(0.05)
    assert outcome.value.text == "1\n2\n3\n4\n5\n"
    assert outcome.liveness == "exited"
    assert len(sent) == 1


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


async def test_a_program_that_a_hung_callback_holds_back_still_ends(supervisor):
    limits = Limits(idle_timeout=0.5, interrupt_grace=0)
    outcome = await supervisor.run(Command(["yes"], on_output=lambda _: hang()), limits=limits)
    assert outcome.state == "timed_out"
    assert outcome.liveness == "exited"
