import asyncio

import pytest

from tests.support import run_script, turns


async def read_the_socket():
    await asyncio.sleep(999)


async def stream():
    await read_the_socket()
    yield


async def directly():
    await read_the_socket()


async def in_a_stream():
    async for _ in stream():
        pass


async def in_a_task():
    await asyncio.create_task(read_the_socket())


async def in_a_gather():
    await asyncio.gather(asyncio.sleep(0), read_the_socket())


async def in_a_wait_for():
    await asyncio.wait_for(read_the_socket(), 9999)


async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(read_the_socket())


async def beside_watchers():
    await asyncio.gather(asyncio.Event().wait(), directly(), asyncio.Event().wait())


@pytest.mark.parametrize(
    "agent",
    [directly, in_a_stream, in_a_task, in_a_gather, in_a_wait_for, in_a_group, beside_watchers],
)
async def test_the_stack_leads_from_the_agent_to_what_it_awaits(supervisor, agent):
    run = supervisor.start(agent)
    await turns()
    run.cancel()
    stack = (await run.wait()).stack
    assert stack.index(f"in {agent.__name__}") < stack.index("await asyncio.sleep(999)")


async def keep_typing():
    await directly()


async def hung_tool():
    await asyncio.Event().wait()


async def test_each_awaited_task_is_shown_once_as_any_of_them_may_be_the_hung_one(supervisor):
    async def agent():
        await asyncio.gather(hung_tool(), keep_typing(), hung_tool(), asyncio.Event().wait())

    run = supervisor.start(agent)
    await turns()
    run.cancel()
    first, second = (await run.wait()).stack.split("In another task:")
    assert first.index("in agent") < first.index("in keep_typing")
    assert "in hung_tool" in second
    assert "in agent" not in second


def test_reading_a_stack_while_threads_start_and_garbage_is_collected_freezes_nothing():
    source = """
        import faulthandler, gc
        from stallwatch._system.stacks import thread_frames

        def start_threads():
            while not done:
                (thread := threading.Thread(target=time.sleep, args=[0.0001])).start()
                thread.join()

        def yield_to_them(phase, info):
            if threading.current_thread() is threading.main_thread():
                time.sleep(0.001)

        def read():  # A new frame each time, for which the interpreter has to allocate.
            return thread_frames(threading.get_ident())

        faulthandler.dump_traceback_later(60, exit=True)
        done = False
        (starter := threading.Thread(target=start_threads)).start()
        gc.callbacks.append(yield_to_them)
        gc.set_threshold(1)
        names = {read()[-2].f_code.co_name for _ in range(40)}
        gc.callbacks.clear()
        done = True
        starter.join()
        print(names, gc.isenabled())
    """
    assert run_script(source) == "{'read'} True\n"
