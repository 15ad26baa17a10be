"""One request and its response, as the run that made it hears them. It knows no HTTP library."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Protocol

from stallwatch._core.errors import Interrupted
from stallwatch._core.fingerprints import UNKNOWN, fingerprint
from stallwatch._core.steps import Cut, Stalled
from stallwatch._formats.model import ReplyReader, is_model_request, retry_after
from stallwatch._formats.model.providers.base import Event
from stallwatch._formats.model.rate_limits import RATE_LIMITS
from stallwatch._formats.model.runaway import RunawayWatch
from stallwatch._system.hook_faults import contain_faults, log_hook_fault
from stallwatch._tracking.interrupt import Interrupt, expect_interrupted
from stallwatch._tracking.jobs import current_role
from stallwatch._tracking.role import Role
from stallwatch._tracking.steps import INNERMOST, Form, Step, scopes_around
from stallwatch._tracking.tracker import (
    Tracker,
    current_scope,
    log_of,
    on_interrupt_anywhere,
    report_request,
)
from stallwatch._workers.task import TASK_NAME
from stallwatch.integrations._shared import (
    NO_CONTENT,
    RUNAWAY,
    WAITING,
    CallFailed,
    OpenSpans,
    announce_cut,
    leave,
    reported,
)
from stallwatch.integrations.http._hearing import Decoder, Hearing

CUT = "stallwatch cut this request, because its run was interrupted"
_OTHER_REQUEST = "an HTTP request"
_STREAM_TYPES = ("event-stream", "eventstream", "ndjson")
_UNKNOWN_TYPE = "application/octet-stream"

Header = Callable[[str], str | None]

# The API call that is waiting for its headers here. Its transport may be another hooked library.
_sending: ContextVar["Exchange | None"] = ContextVar("stallwatch.sending", default=None)


class Wire(Protocol):
    """One library's side of an exchange."""

    def cut(self) -> None:
        """Make the request's reads and writes fail. Safe from any thread, and never blocks."""

    def release(self) -> None:
        """The exchange is over, and `cut` must no longer reach its connection."""

    def cut_error(self) -> Exception:
        """What a cut request raises where it must not raise `Interrupted`."""

    def timeout_error(self, text: str) -> Exception:
        """The library's own read timeout, which a request raises if its step has stalled."""

    def decoder(self, encoding: str) -> Decoder | None:
        """A new decoder of the library's own for this Content-Encoding, if it has one."""


def open_exchange(
    tracker: Tracker,
    method: str,
    path: str,
    host: str = "",
    *,
    is_call: bool = False,
    address: object = None,
    body: object = None,
) -> "Exchange | None":
    """The exchange for a request, or None if the request is no concern of the run's.

    A model request is an API call, and so is any other if `is_call` says so. Its `address`
    holds all of its URL, in any form.
    """
    role, is_model = current_role(), is_model_request(method, path, host)
    if is_model:
        with contain_faults("http"):
            report_request(tracker, body)
    if role is Role.THREAD:
        if tracker.interrupted or not is_model:
            return None
        return Exchange(tracker, is_call=True, raises_interrupted=False)
    if is_call or is_model:
        return Exchange(tracker, is_call=True, raises_interrupted=True)
    is_comparable = isinstance(body, bytes | str | dict | list | None)
    request = partial(fingerprint, method, address, body if is_comparable else UNKNOWN)
    # After a cut, a request is clean-up, unless it is a client's retry of one that was cut.
    log = log_of(tracker)
    is_clean_up = current_scope(log).error is not None and not _was_cut(request(), log.interrupt)
    if is_clean_up and tracker.interrupted:
        return None
    is_agent = role is Role.AGENT and not _in_spawned_task()
    return Exchange(
        tracker,
        is_call=False,
        raises_interrupted=is_agent,
        request=request,
        is_clean_up=is_clean_up,
    )


def _was_cut(request: bytes, run: Interrupt) -> bool:
    scopes = scopes_around(INNERMOST.get(), run)
    return any(request in scope.cut_requests for scope in scopes if scope.cut_requests)


def _in_spawned_task() -> bool:
    """Such a task may be a library's, which serves other runs and would die of `Interrupted`."""
    try:
        task = asyncio.current_task()
    except RuntimeError:  # This thread has no loop.
        return False
    return task is not None and task.get_name() != TASK_NAME


class Exchange:
    """Lasts from before the request is sent until its response is closed or fails."""

    def __init__(
        self,
        tracker: Tracker,
        *,
        is_call: bool,
        raises_interrupted: bool,
        request: Callable[[], bytes] | None = None,
        is_clean_up: bool = False,
    ) -> None:
        """`request` gives its fingerprint. Clean-up in a cut block is cut only with its run."""
        self.tracker, self._request = tracker, request
        self.ended = False
        self._is_call = is_call
        self._raises_interrupted = raises_interrupted
        self._hearing: Hearing | None = None
        self._on_end = ExitStack()
        self.step: Step | None = None
        """Its own, if it is an API call in a run that has step limits."""
        self._log = log_of(tracker)
        self._scope = self._log.interrupt if is_clean_up else current_scope(self._log)
        self._within = INNERMOST.get()
        self._stalled: Stalled | None = None

    @contextmanager
    def sending(self, wire: Wire) -> Iterator[None]:
        """Begin, around the wait for the headers.

        An API call's span belongs to the frame of the `with` block. While that frame runs, a
        timeout's stack shows it, even in a thread that the agent started.
        """
        tracker, outer = self.tracker, _sending.get()
        self._wire = wire
        is_inner = outer is not None and outer.tracker is tracker and outer._awaits_headers
        token = _sending.set(self if self._is_call else outer)
        try:
            with self.guard():
                self.check()
                with contain_faults("http"):
                    if not self._is_call:
                        tracker.keepalive(_OTHER_REQUEST)
                    elif not is_inner and not self._carry_model_call():
                        self._on_end.enter_context(reported(tracker.api_call()))
                    self._watch(outer if is_inner else None)
                    if self._is_call:
                        log_of(tracker).model_asked()
                yield
        finally:
            with suppress(ValueError):  # The collector closes a coroutine in another context.
                _sending.reset(token)

    def _watch(self, outer: "Exchange | None") -> None:
        """Arrange for its cut. As the transport of an `outer` exchange, it shares that one's."""
        if outer is not None:
            self._scope, self._within = outer._scope, outer._within
        elif self._is_call and (steps := self._log.steps) is not None:
            step = self.step = Step(Form.REQUEST, "API call", thread_id=threading.get_ident())
            steps.set_limits(step, None)
            steps.enter(step, self._within)
            self._scope, self._within = step.scope, step
            self._on_end.push(lambda kind, error, _: steps.leave(step, is_progress=error is None))
        is_step = self._scope is not self._log.interrupt
        undo = is_step and self._scope.register(self._wire.cut, is_quick=True)
        self._on_end.callback(undo or on_interrupt_anywhere(self.tracker, self._wire.cut))

    def cut(self, cause: Cut) -> None:
        """Cut this call at once. If the agent ends of that, the run ends for `cause`."""
        if not self.ended and not self.is_cut:
            self._stalled = announce_cut(self.tracker, cause)
            if self._stalled is not None:
                self._wire.cut()

    @property
    def is_cut(self) -> bool:
        return bool(self._scope.error or self._stalled or self._log.interrupt.error)

    @property
    def _awaits_headers(self) -> bool:
        return self._hearing is None and not self.ended

    def _carry_model_call(self) -> bool:
        """If a framework has reported the call that this request carries, do not count it again."""
        spans = OpenSpans.find(self.tracker)
        call = spans.carry() if spans else None
        if call is None:
            return False

        def give_back(kind: object, error: BaseException | None, traceback: object) -> None:
            call.release()
            self.tracker.keepalive(WAITING if error is None else "API call failed")

        self._on_end.push(give_back)
        self.tracker.keepalive(WAITING)
        return True

    def cut_error(self) -> BaseException:
        """An SDK would take the library's own error for a fault of the network, and retry.

        That is just what should happen if only this step has been cut.
        """
        cause = self._stalled or self._scope.error
        if isinstance(cause, Stalled) and not self.tracker.interrupted:
            error = self._wire.timeout_error(str(cause))
            error.__cause__ = cause
        elif self._raises_interrupted:
            expect_interrupted()
            return Interrupted()
        else:
            error = self._wire.cut_error()
        if self._request is not None:
            request, origin = self._request(), self._scope.origin()
            with self._log.lock:
                origin.cut_requests = origin.cut_requests or set()
                origin.cut_requests.add(request)
        return error

    def check(self) -> None:
        """Raise if the request has been cut. To its reader, a cut can look like the body's end."""
        if self.is_cut:
            raise self.cut_error()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Around the library's I/O."""
        try:
            yield
        except GeneratorExit:  # The reader has had enough, which is no failure.
            raise
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        """The library's I/O raised `error`. If a cut caused that, raise what a cut raises."""
        self.end(error)
        is_ours = isinstance(error, Interrupted) and not self._raises_interrupted
        if isinstance(error, Exception) or is_ours:
            self.check()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around our own work on a response. If that fails, the response goes on unheard."""
        try:
            yield
        except Exception as error:
            log_hook_fault("http", error)
            self.end(error)

    def receive(
        self,
        status: int,
        header: Header,
        *,
        is_decoded: bool = False,
        unframe: Callable[[bytes], bytes] | None = None,
    ) -> Hearing:
        """The headers are in. Gives what takes the body, which `is_decoded` if decompressed."""
        content_type = header("content-type") or ""
        encoding = "" if is_decoded else (header("content-encoding") or "").strip().lower()
        decoder = None
        if encoding not in ("", "identity"):
            # A download is not worth decompressing twice: only its size matters.
            if self._is_call or any(kind in content_type.lower() for kind in _STREAM_TYPES):
                decoder = self._wire.decoder(encoding)
            if decoder is None:
                content_type = _UNKNOWN_TYPE
        listener = self._repetition_listener()
        hearing = self._hearing = Hearing(
            ReplyReader(status, content_type, known_only=not self._is_call, listener=listener),
            self._log,
            self._within,
            NO_CONTENT if self._is_call else _OTHER_REQUEST,
            unframe=unframe,
            decode=decoder,
            at_once=listener is not None,  # A runaway is cut at the delta that shows it.
        )
        if self.step is not None:
            self.step.pause()
        self.tracker.keepalive(WAITING if self._is_call else _OTHER_REQUEST)
        if self._is_call:
            wait = retry_after(status, header, time.time())
            log_of(self.tracker).model_answered(status if status in RATE_LIMITS else None, wait)
        return hearing

    def _repetition_listener(self) -> Callable[[Event], None] | None:
        if (counter := self._log.step_counter) is None or not self._is_call:
            return None
        watch = RunawayWatch()

        def listen(event: Event) -> None:
            counter.history.hear(event)
            if not watch.ran_away:
                watch.hear(event)
                if watch.ran_away:
                    self.cut(RUNAWAY)

        return listen

    def finish(self) -> None:
        """The whole body has been heard."""
        with contain_faults("http"):
            if not self.ended and self._hearing is not None:
                self._hearing.finish()
        self.end()

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts. Never raises."""
        if self.ended:
            return
        self.ended = True
        with contain_faults("http"):
            self._wire.release()
            tools = self._hearing.requested_tools() if self._hearing and error is None else None
            leave(self._on_end, CallFailed() if error is None and tools is None else error)
            if tools and self._is_call:
                log_of(self.tracker).model_requested(tools)
