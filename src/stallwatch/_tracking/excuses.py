"""The reasons for which a run may be silent. Part of its journal, whose lock guards them."""

from math import inf

from stallwatch._core.activity import Clues, Quiet, ScopeLimits, Wait
from stallwatch._core.quiet_times import quiet_time
from stallwatch._tracking.scope import Kind, Scope


class Excuses:
    __slots__ = (
        "_children",
        "_limits",
        "_quiet",
        "_rate_limit",
        "_refused_at",
        "_requested_at",
        "_retried",
        "_retry_at",
        "_wait_began",
        "_waits",
        "free_since",
        "requested",
        "waited",
    )

    def __init__(self, limits: ScopeLimits) -> None:
        self._limits = limits
        self._waits: dict[Scope, None] = {}
        self._quiet: dict[Scope, None] = {}
        self._children = 0
        self._wait_began = self.waited = 0.0
        """The seconds spent in waits that are over."""
        self.free_since = -inf
        """When the agent was last let go on. It is infinite while the agent is held back."""
        self.requested: tuple[str, ...] = ()
        """The tools that the model asked for, until the agent is seen to have moved on."""
        self._requested_at = self._refused_at = -inf
        self._rate_limit: int | None = None
        self._retried = False
        # By task or thread, since one caller's request does not end another's wait.
        self._retry_at: dict[int, float] = {}

    def allow(self, scope: Scope) -> None:
        """Give a span that is about to open the silence that the settings allow it."""
        limits, seconds, field = self._limits, None, "quiet_tools"
        if scope.kind is Kind.MODEL:
            seconds, field = quiet_time(limits.quiet_models, scope.model_name), "quiet_models"
        elif scope.kind is Kind.TOOL:
            seconds = self.listed(scope.name) or (scope.is_hidden and limits.hidden_quiet_for)
        if seconds and seconds >= (scope.quiet_for or 0.0):
            scope.quiet_for, scope.quiet_field = seconds, field

    # Scopes. Each of these gives whether it may have brought a deadline nearer.

    def opened(self, scope: Scope, now: float) -> bool:
        if scope.kind is Kind.WAIT:
            self._wait_began = self._wait_began if self._waits else now
            self._waits[scope] = None
        elif scope.kind is Kind.CHILD:
            self._children += 1
        elif scope.quiet_for is not None:
            self._quiet[scope] = None
        return scope.kind is Kind.WAIT

    def closed(self, scope: Scope, now: float) -> bool:
        if scope.kind is Kind.WAIT:
            del self._waits[scope]
            self.waited += 0.0 if self._waits else now - self._wait_began
        elif scope.kind is Kind.CHILD:
            self._children -= 1
        elif scope in self._quiet:
            del self._quiet[scope]
        else:
            return False
        return True

    # What the model's replies say about the silence that follows them.

    def asked(self, caller: int) -> bool:
        """A model request is being sent. True if that ends a wait which its caller was allowed."""
        self._retried = True
        return self._retry_at.pop(caller, None) is not None

    def answered(self, caller: int, now: float, rate_limit: int | None, wait: float | None) -> None:
        self._rate_limit, self._refused_at, self._retried = rate_limit, now, False
        if wait:
            # Callers that never came back are forgotten, so this does not grow with the run.
            self._retry_at = {who: at for who, at in self._retry_at.items() if at > now}
            self._retry_at[caller] = now + wait

    def request(self, tools: tuple[str, ...], now: float) -> None:
        """Any that are still there come from a call that overlapped this one."""
        self.requested, self._requested_at = tuple(dict.fromkeys(self.requested + tools)), now

    def moved_on(self, scope: Scope) -> bool:
        """A model call or a tool has begun. True if that ends a requested tool that may be quiet.

        The span of one requested tool says nothing about the others.
        """
        is_requested = scope.kind is Kind.TOOL and scope.name in self.requested
        ended = (scope.name,) if is_requested else self.requested
        self.requested = tuple(name for name in self.requested if name not in ended)
        return any(map(self.listed, ended))

    # Reading them.

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    @property
    def has_children(self) -> bool:
        return self._children > 0

    @property
    def is_paused(self) -> bool:
        """Whether no silence counts at present."""
        return bool(self._waits or self._children) or self.free_since == inf

    @property
    def retry_at(self) -> float:
        """When the longest wait that a server asked for is over."""
        return max(self._retry_at.values()) if self._retry_at else -inf

    def listed(self, tool: str) -> float | None:
        return quiet_time(self._limits.quiet_tools, tool)

    def waits(self) -> tuple[Wait, ...]:
        return tuple(Wait(s.began or 0.0, s.quiet_for, s.name) for s in list(self._waits))

    def quiet(self) -> tuple[Quiet, ...]:
        if not (self._quiet or self.requested):
            return ()
        scopes = list(self._quiet)  # The collector can close one at any moment.
        of_spans = [Quiet(s.began or 0.0, s.quiet_for or 0.0, s.quiet_field) for s in scopes]
        listed = filter(None, map(self.listed, self.requested))
        return (*of_spans, *(Quiet(self._requested_at, each, "quiet_tools") for each in listed))

    def clues(
        self, progress_at: float, repeated: tuple[str, ...], *, has_spans: bool, is_unheard: bool
    ) -> Clues:
        hidden = [scope.name for scope in list(self._quiet) if scope.is_hidden]
        return Clues(
            requested_tools=() if has_spans else self.requested,
            # Progress since a rate limit shows that the agent has got past it.
            rate_limit=self._rate_limit if self._refused_at >= progress_at else None,
            retried=self._retried,
            hidden_tool=hidden[-1] if hidden else "",
            reported_nothing=is_unheard,
            repeated_tools=repeated,
        )
