"""Tasks and queues: what a run starts, and whose item a worker has taken.

These are asyncio's and uvloop's tasks, the queues of asyncio and `queue`, and anyio's streams.
"""

import asyncio
import queue
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch._patching import Patches, contain_faults, in_run, log_hook_fault
from stallwatch._tracking.tracker import current

_GETS = ("Queue.get", "MemoryObjectReceiveStream.receive")
_STACKS = (queue.LifoQueue, asyncio.LifoQueue)  # As they are now: gevent may replace the first.
# A task that only takes one item, as under `wait_for`, takes it for the task that made it.
_takes_for: WeakKeyDictionary[object, Any] = WeakKeyDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    if module is asyncio:
        patches.wrap(module.BaseEventLoop, "create_task", _create_task)
        _follow_items(patches, module.Queue, "put_nowait", module.Queue, "get_nowait")
    elif module is queue:
        if module.Queue.__module__ == "queue":  # gevent's, like `SimpleQueue`, takes no hook.
            _follow_items(patches, module.Queue, "put", module.Queue, "get")
    elif module.__name__ == "uvloop":
        patches.wrap(module.Loop, "create_task", _create_task)
    else:
        sender, receiver = module.MemoryObjectSendStream, module.MemoryObjectReceiveStream
        _follow_items(patches, sender, "send_nowait", receiver, "receive")


def _follow_items(patches: Patches, sender: type, put: str, receiver: type, get: str) -> None:
    patches.wrap(receiver, "__init__", _make, only_in_run=True)
    patches.wrap(sender, put, _put)
    patches.wrap(receiver, get, _receive if get == "receive" else _get)


def _create_task(create: Any, loop: Any, args: Any, kwargs: Any) -> Any:
    task = create(*args, **kwargs)
    try:
        name = getattr(args[0], "__qualname__", "") if args else ""
        if name in _GETS and asyncio._get_running_loop() is loop:
            _takes_for[task] = asyncio.current_task()
        if tracker := in_run():
            tracker.started(task, f"task {name}")
    except Exception as error:
        log_hook_fault("tasks", error)
    return task


def _make(make: Any, channel: Any, args: Any, kwargs: Any) -> None:
    make(*args, **kwargs)
    if _carries_work(channel):
        with contain_faults("tasks"):
            current().made(channel)


def _put(put: Any, channel: Any, args: Any, kwargs: Any) -> Any:
    """The note comes first, since another thread may take the item at once."""
    if args and _carries_work(channel):
        try:
            current().gave(channel, args[0])
        except Exception as error:
            log_hook_fault("tasks", error)
    return put(*args, **kwargs)


def _get(get: Any, channel: Any, args: Any, kwargs: Any) -> Any:
    return _taken(channel, get(*args, **kwargs))


async def _receive(receive: Any, channel: Any, args: Any, kwargs: Any) -> Any:
    return _taken(channel, await receive(*args, **kwargs))


def _taken(channel: Any, item: object) -> object:
    if _carries_work(channel):
        try:
            task = asyncio.current_task() if _takes_for and asyncio._get_running_loop() else None
            current().took(channel, item, by=_takes_for.pop(task, None) if task else None)
        except Exception as error:
            log_hook_fault("tasks", error)
    return item


def _carries_work(channel: object) -> bool:
    """Pools of connections are stacks, as urllib3's is. Work is not served last in, first out."""
    return not isinstance(channel, _STACKS)
