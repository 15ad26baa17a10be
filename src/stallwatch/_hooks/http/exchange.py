"""One request and its response, as the run that made it hears them. It knows no HTTP library."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Protocol

from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._formats.model import ModelRequest, ReplyReader, read_request, retry_after
from stallwatch._formats.model.framing.base import LONGEST_EVENT
from stallwatch._formats.model.providers.base import Event
from stallwatch._formats.model.rate_limits import RATE_LIMITS
from stallwatch._hooks.frameworks import NO_CONTENT, STREAMING, WAITING, CallFailed
from stallwatch._hooks.http.body import BodyFeed
from stallwatch._hooks.http.body import Decoder as Decoder
from stallwatch._hooks.http.contest import Contest
from stallwatch._hooks.http.uploads import upload_watch
from stallwatch._patching import contain_faults, in_run, log_hook_fault, working_for_run
from stallwatch._tracking.span import Span
from stallwatch._tracking.tracker import NO_TRACKER, Tracker

_OTHER_REQUEST = "an HTTP request"
_STREAM_TYPES = ("event-stream", "eventstream", "ndjson")
_MOST_PUT_ASIDE = 1 << 15
_MOST_UNJUDGED = 1 << 11
"""The same under `repeat_limit`, so that a reply which repeats itself is soon cut."""
_SMALL_BODY = 1 << 16
# A reply that is sent whole is one event, and shows no content until all of it has come.
MOST_HELD = LONGEST_EVENT + _SMALL_BODY
_UNHEARD = NO_TRACKER.begin("model")
_UNKNOWN_TYPE = "application/octet-stream"

Header = Callable[[str], str | None]

# The model call that is waiting for its headers here. Its transport may be another hooked library.
_sending: ContextVar["Exchange | None"] = ContextVar("stallwatch.sending", default=None)


class Wire(Protocol):
    """One library's side of an exchange."""

    is_async: bool

    def cut(self) -> None:
        """Make the request's reads and writes fail: on its loop if it is async, else anywhere."""

    def socket(self) -> Any:
        """The one that this request alone is using, if that is known."""

    def release(self) -> None:
        """The exchange is over, and `cut` must no longer reach its connection."""

    def broken(self, text: str) -> Exception:
        """The library's own error for a broken connection."""

    def timed_out(self, text: str) -> Exception:
        """The library's own read timeout."""

    def decoder(self, encoding: str) -> Decoder | None:
        """A new decoder of the library's own for this Content-Encoding, if it has one."""


def open_exchange(
    method: str,
    path: str,
    host: str = "",
    *,
    is_call: bool = False,
    address: object = None,
    body: object = None,
) -> "Exchange | None":
    """The exchange for a request, or None if the request is no concern of a run's.

    A model request is a model call, and so is any other if `is_call` says so. Its `address` holds
    all of its URL, in any form.
    """
    asked = read_request(method, path, body) if in_run() else None
    if (tracker := in_run() if asked else working_for_run()) is None:
        return None
    is_small = body is None or (isinstance(body, bytes | str) and len(body) < _SMALL_BODY)
    if asked or is_call:
        return Exchange(tracker, host, asked, is_call=True, is_small=is_small)
    # An upload is known again by its address: a stream cannot be compared, and each try of a
    # multipart body has a new boundary.
    is_upload = not isinstance(body, bytes | str | dict | list | None) or _is_multipart(body)
    request = (method, address, "an upload" if is_upload else body)
    return Exchange(tracker, host, request, is_call=False, is_small=is_small)


def _is_multipart(body: object) -> bool:
    return isinstance(body, bytes) and body.startswith(b"--")


class Exchange:
    """Lasts from before the request is sent until its response is closed or fails.

    While a hedge or the limit on the first token may act, its reply `is_held` from the caller.
    """

    _reader: ReplyReader
    _body: BodyFeed
    _wire: Wire

    def __init__(
        self, tracker: Tracker, host: str, request: object, *, is_call: bool, is_small: bool
    ) -> None:
        self._tracker, self._host, self._request, self._is_call = tracker, host, request, is_call
        self._is_small = is_small
        self._span = self._touched = _UNHEARD
        self.is_safe_to_repeat = isinstance(request, ModelRequest) and request.is_safe_to_repeat
        self.ended = self.is_cut = self.is_timed = False
        self.when_slow: Callable[[], object] | None = None
        """Sends a `rival`. It is called in any thread."""
        self.give_up: Callable[[], object] | None = None
        """What to do if it loses, in place of cutting its wire."""
        self._contest: Contest[Exchange] | None = None
        self._held_size = 0
        self._held_events: list[Event] = []
        self._carried: Exchange | None = None
        """The exchange of another library that this one is the transport of."""
        self._transport: Exchange | None = None
        self._as_call: Span | None = None
        """For a request that only its reply has shown to be a model call."""
        self._has_headers, self._most_aside = False, _MOST_PUT_ASIDE

    @property
    def span(self) -> Span:
        """Of two requests for one reply, only one is heard."""
        if self._carried is not None:
            return self._carried.span
        contest = self._contest
        return self._span if contest is None or contest.leader is self else _UNHEARD

    def begin(self, wire: Wire) -> None:
        self._wire, outer, request, self._request = wire, _sending.get(), self._request, None
        if self._contest is not None:  # It is a rival.
            return
        if outer and outer._tracker is self._tracker and not (outer._has_headers or outer.ended):
            self._carried, outer._transport = outer, self
            return
        span = self._span = self._tracker.begin(
            "model" if self._is_call else "request",
            "" if self._is_call else self._host,
            cut=self._cut_all,
            threadsafe=not wire.is_async,
            request=request,
        )
        self.is_timed, when_slow, self.when_slow = span.has_limit, self.when_slow, None
        if not self._is_small:
            span.watch_upload(upload_watch(lambda: None if self._has_headers else self.socket()))
        if not self._is_call:
            span.keepalive(_OTHER_REQUEST)
            return
        self._contest = Contest(self)
        if not ((when_slow and span.hedge(when_slow)) or span.has_first_token_limit):
            self._contest = None

    @contextmanager
    def sending(self, wire: Wire) -> Iterator[None]:
        """Begin, around the wait for the headers."""
        self.begin(wire)
        token = _sending.set(self if self._is_call else _sending.get())
        try:
            with self.guard(), self.reading():
                self.check()
                yield
        finally:
            with suppress(ValueError):  # The collector closes a coroutine in another context.
                _sending.reset(token)

    def socket(self) -> Any:
        return self._transport.socket() if self._transport else self._wire.socket()

    def _cut_all(self) -> None:
        contest = self._contest
        self._cut()
        if contest is not None and contest.second is not None:
            contest.second._cut()

    def _cut(self) -> None:
        self.is_cut = True
        if hasattr(self, "_wire"):  # A rival that has yet to begin will `check`.
            self._wire.cut()
        if self._transport is not None:
            self._transport._cut()

    # Two requests for one reply.

    def rival(self) -> "Exchange | None":
        """The exchange for sending it once more. None if it is too late for that."""
        rival = Exchange(self._tracker, self._host, None, is_call=True, is_small=True)
        rival._span, rival.is_timed = self._span, self.is_timed
        rival._contest = contest = self._contest
        return rival if contest and not self.is_cut and contest.enter(rival) else None

    @property
    def is_held(self) -> bool:
        if self._contest is None or self._contest.is_decided or self.ended:
            return False
        return self._held_size < MOST_HELD and not self._reader.should_be_passed_on

    @property
    def has_lost(self) -> bool:
        contest = self._contest
        return contest is not None and contest.is_decided and contest.leader is not self

    @property
    def had_rival(self) -> bool:
        return self._contest is not None and self._contest.second is not None

    def pass_on(self) -> None:
        """It is no longer held. Raises unless the caller is to have its response."""
        if (contest := self._contest) is not None:
            self._claim(is_answer=self._has_headers and self._reader.succeeded)
            self.is_cut |= contest.leader is not self
        if self.is_cut:
            self.check()

    def _claim(self, *, is_answer: bool) -> None:
        """The first request may end the contest in any way, and the second only with an answer."""
        contest = self._contest
        if contest is None or not (self is contest.first or (is_answer and self._reader.is_answer)):
            return
        if not contest.decide(self):
            return
        if (second := contest.second) is None:
            self._contest = None
            return
        loser = contest.first if self is second else second
        self._span.hedged("second" if self is second else "first" if is_answer else "neither")
        if loser.give_up is None:
            loser._cut()
        elif not loser.ended:
            loser.is_cut = True
            loser.give_up()
        self.give_up = loser.give_up = None
        for event in self._held_events:
            self._span.heard(event)

    def _hear_event(self, event: Event) -> None:
        if self._contest is None or self._contest.is_decided or not self.had_rival:
            self.span.heard(event)
        else:
            self._held_events.append(event)

    # Its I/O.

    def check(self) -> None:
        """Raise if it has been cut, which to its reader can look like the end of the body.

        A step's cut is the library's own timeout, so that an SDK retries as it would for that.
        """
        try:
            self.span.check()
        except Stalled as cut:
            raise self._wire.timed_out(str(cut)) from cut
        except ConnectionAbortedError as cut:
            raise self._wire.broken(str(cut)) from None
        if self.is_cut and self.span is _UNHEARD:
            raise self._wire.broken("another request has answered this call")

    def reading(self) -> AbstractContextManager[None]:
        """Around one wait for the server, and inside `guard`."""
        return self.span.reading() if self.is_timed else nullcontext()

    @contextmanager
    def guard(self, *, is_fatal: bool = True) -> Iterator[None]:
        """Around the library's I/O. If it fails of a cut, that is what is raised."""
        try:
            yield
        except GeneratorExit:  # The reader has had enough, which is no failure.
            raise
        except BaseException as error:
            if is_fatal:
                self.end(error)
            if isinstance(error, Exception | Interrupted):
                self.check()
            raise

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around our own work on a response. If that fails, the response goes on unheard."""
        try:
            yield
        except Exception as error:
            log_hook_fault("http", error)
            self.end(error)

    def receive(self, status: int, header: Header, *, is_decoded: bool = False) -> None:
        """The headers are in. The body that `hear` will get `is_decoded` if it is decompressed."""
        content_type = header("content-type") or ""
        encoding = "" if is_decoded else (header("content-encoding") or "").strip().lower()
        decode = None
        if encoding not in ("", "identity"):
            # A download is not worth decompressing twice: only its size matters.
            if self._is_call or any(kind in content_type.lower() for kind in _STREAM_TYPES):
                decode = self._wire.decoder(encoding)
            if decode is None:
                content_type = _UNKNOWN_TYPE
        listener = None
        if self._is_call and self._tracker.counts_repeats and not self._transport:
            listener, self._most_aside = self._hear_event, _MOST_UNJUDGED
        self._reader = ReplyReader(
            status,
            content_type,
            known_only=not self._is_call,
            is_open_ended=header("content-length") is None,
            listener=listener,
        )
        self._body, self._has_headers = BodyFeed(self._reader, decode), True
        self.span.keepalive(WAITING if self._is_call else _OTHER_REQUEST)
        if self._is_call:
            rate_limit = status if status in RATE_LIMITS else None
            self.span.answered(rate_limit, retry_after(status, header, time.time()))

    def hear(self, data: bytes) -> None:
        """Take the next piece of the body. Never raises.

        Most pieces follow progress at once. They are put aside and read in one go, for the
        failures and the tools that they may name, which is far cheaper.
        """
        self._held_size += len(data)
        aside, span = self._body.aside, self._touched
        if len(aside) < self._most_aside and span.touch_again(STREAMING):
            aside += data
        else:
            self.judge(data)

    def judge(self, data: bytes) -> bool:
        """Like `hear`, but read the piece now, and say whether it was progress."""
        if self._body.read(data):
            self._progress()
            return True
        self.span.keepalive(NO_CONTENT if self._is_call else _OTHER_REQUEST)
        if self._reader.in_block:
            self.span.in_block()
        return False

    def _progress(self) -> None:
        if (contest := self._contest) is not None and not contest.is_decided:
            self._claim(is_answer=True)
        elif not (self._is_call or self._as_call or self._carried) and self._reader.is_models:
            self._as_call = self._tracker.begin("model")
        self._touched = self.span
        self._touched.touch(STREAMING)

    def finish(self) -> None:
        """The whole body has been heard."""
        with contain_faults("http"):
            if self._has_headers and not self.ended:
                self._body.catch_up()
                if self._reader.finish():
                    self._progress()
        self.end()

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts. Never raises."""
        if self.ended:
            return
        self.ended, reader = True, self._reader if self._has_headers else None
        with contain_faults("http"):
            self._wire.release()
            if self._carried is not None:
                return
            self._transport = None
            if reader:
                self._body.catch_up()
            if error is None and not (
                reader and reader.succeeded and not self._body.is_undecodable
            ):
                error = CallFailed()
            self._claim(is_answer=error is None)
            call = self.span if self._is_call else self._as_call
            self.span.end(error)
            if call is not None:
                call.end(error)
                if error is None and reader and reader.requested_tools:
                    call.asked_for(reader.requested_tools)
