"""The child, from its start to the function's result."""

import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

from stallwatch._system.threads import start_real_thread
from stallwatch._tracking.tracker import CURRENT, Tracker
from stallwatch._workers.isolated.forwarding import ForwardingJournal
from stallwatch._workers.isolated.local_run import LocalRun, cut_behind
from stallwatch._workers.isolated.parcels import Packer, Unpacker
from stallwatch._workers.isolated.wire import Message, Setup, read_messages


def main() -> None:
    # The pipes move to descriptors that no subprocess inherits, and that nothing prints to.
    orders, reports, dumps = _moved(0, "rb"), _moved(1, "wb"), _moved(2, "wb")
    _dump_stacks_to(dumps)
    messages = read_messages(orders)
    setup = Setup(*next(messages))
    sys.argv = setup.argv
    _point_at_nothing(0)
    for number, output in enumerate(setup.outputs or (2,), start=1):
        os.dup2(output, number)
    for output in setup.outputs:
        os.close(output)

    limits, slow_models = pickle.loads(setup.limits)
    journal = ForwardingJournal(reports, setup, limits)
    journal.start(run := LocalRun(journal, setup, slow_models))
    _silence_forks(journal, orders, reports, dumps)
    CURRENT.set(Tracker(journal))
    send_result = partial(_send_result, journal, setup.name)
    try:
        job = Unpacker(message[1] for message in messages)
        for prepare in job.unpack("the gateway's set-up"):
            prepare()
        function = job.unpack(f"the function {setup.name}")
        numbers = range(1, setup.argument_count + 1)
        args = [job.unpack(f"argument {number} of {setup.name}") for number in numbers]
    except Exception as error:
        send_result(error=error)
        return
    del job
    # The function's module may have had gevent patch the process, which no thread must precede.
    for serve in (journal.send_batches, run.looks.serve, partial(_obey, messages, run)):
        start_real_thread(serve)
    journal.send("began")
    run.call_agent(function, args, send_result)


def _moved(descriptor: int, mode: str) -> IO[bytes]:
    """It stays open until the process ends, however the interpreter shuts down."""
    return open(os.dup(descriptor), mode, buffering=0, closefd=False)


def _point_at_nothing(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(null)


def _dump_stacks_to(pipe: IO[bytes]) -> None:
    """faulthandler needs no GIL. It can crash on a thread that is running, though.

    So the gateway's request, with which a stop begins, is only for the thread that takes the
    signal. The other threads are shown when the process is about to end anyway.
    """
    faulthandler.enable(pipe)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGURG, pipe, all_threads=False)
        faulthandler.register(signal.SIGTERM, pipe, chain=True)


def _silence_forks(journal: ForwardingJournal, *pipes: IO[bytes]) -> None:
    """A fork may go on to return from the function, and its result is not the run's."""

    def in_fork() -> None:
        journal.lock.release()
        for pipe in pipes:
            _point_at_nothing(pipe.fileno())

    if sys.platform != "win32":
        mutex = journal.lock
        os.register_at_fork(
            before=mutex.acquire, after_in_parent=mutex.release, after_in_child=in_fork
        )


def _obey(messages: Iterator[Message], run: LocalRun) -> None:
    orders: dict[str, Callable[..., None]] = {
        "look": run.looks.ask,
        "cut": run.cut,
        "judged": run.judged,
        "interrupt": run.interrupt,
    }
    for kind, *facts in messages:
        orders[kind](*facts)


def _send_result(
    journal: ForwardingJournal, name: str, value: object = None, error: BaseException | None = None
) -> None:
    what, trace = f"the value of {name} ({type(value).__name__})", None
    if error is not None:
        what = f"the {type(error).__name__} that {name} raised"
        inside = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, inside))
    send = partial(journal.send, "piece")
    journal.send("result")
    try:
        Packer(send).pack(value if error is None else error, what)
    except pickle.PicklingError as failure:
        journal.send("result")
        Packer(send).pack(failure, what)
        trace = trace or "".join(traceback.format_exception(failure.__cause__))
    journal.send("done", what, trace, cut_behind(error, journal.tree))
