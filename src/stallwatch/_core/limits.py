"""The limits of one run, and how they inherit and derive."""

import re
from collections.abc import Collection, Mapping
from math import inf
from typing import Annotated, Any, Literal, NamedTuple, Self, TypedDict, Unpack

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from stallwatch._core.activity import ModelNotes, ScopeLimits, StepLimit
from stallwatch._core.catalogue import Catalogue, Templates
from stallwatch._core.durations import OFF_WORDS, Duration, parse_duration
from stallwatch._core.errors import ConfigError
from stallwatch._core.hedges import LONGEST_DEFAULT
from stallwatch._core.quiet_times import hidden_quiet_for, parse_quiet_times, quiet_times_json
from stallwatch._core.repetition import parse_tool_names, warning_length
from stallwatch._core.text import one_line

CONFIRM_TIME = 2.0
"""What a stop may take beyond its three waits, to capture the stack and confirm the exit."""

HANDSHAKE_TIMEOUT = 60.0
"""The default startup limit of a protocol with a handshake."""

_LATE = 0.8
"""The share of `total_timeout` at which the model is told to finish."""

ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def parse_count(value: object) -> int | None:
    """Give a positive whole number, or None for off. Raises ValueError."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text in OFF_WORDS:
            return None
        if whole := re.fullmatch(r"([+-]?[0-9]{1,18})(?:\.0*)?", text):
            value = int(whole[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or value is False or value == inf:
        return None
    if not isinstance(value, int) or value is True:
        raise ValueError("expected a whole number, or 0, off, false or unlimited for no limit")
    return value if value > 0 else None


def parse_switch(value: object) -> bool:
    if isinstance(value, str | int) and (word := str(value).strip().lower()) in ON + _OFF:
        return word in ON
    raise ValueError("expected true, yes, on or 1, or false, no, off or 0")


def shown(value: object) -> str:
    """A refused value as an error quotes it: on one line, and short."""
    if isinstance(value, int) and value.bit_length() > 256:  # Python may refuse to print it.
        return "a very large number"
    text = repr(value)
    return text if len(text) <= 80 and text.isprintable() else one_line(text, 80)


Seconds = Annotated[float | None, BeforeValidator(lambda value: parse_duration(value))]
Wait = Annotated[float, BeforeValidator(lambda value: parse_duration(value) or 0.0)]
Count = Annotated[int | None, BeforeValidator(parse_count)]
Switch = Annotated[bool, BeforeValidator(parse_switch)]
ToolNames = Annotated[tuple[str, ...], BeforeValidator(parse_tool_names)]
SecondsByName = Annotated[
    Mapping[str, float] | None,
    BeforeValidator(parse_quiet_times),
    AfterValidator(parse_quiet_times),  # In between, pydantic copies a mapping to a dict.
    PlainSerializer(quiet_times_json),
]


class Origin(NamedTuple):
    """Where a setting got its value or, for a default, where an operator would set it."""

    kind: Literal["argument", "environment", "dotenv", "file", "default"]
    name: str
    """As it is written there: "agent.gateway_timeout", "HERMES_AGENT_TIMEOUT"."""
    path: str | None = None
    """The file, if there is one."""


class LimitValues(TypedDict, total=False):
    """What the constructor takes, which is more than the fields read as."""

    idle_timeout: Duration
    progress_timeout: Duration
    idle_warning: Duration
    notify_interval: Duration
    startup_timeout: Duration
    total_timeout: Duration
    queue_timeout: Duration
    first_token_timeout: Duration
    call_idle_timeout: Duration
    tool_idle_timeout: Duration
    hedge_after: Duration
    interrupt_grace: Duration
    terminate_grace: Duration
    kill_wait: Duration
    poll_interval: Duration
    max_iterations: int | str | None
    quiet_tools: Mapping[str, Duration] | str | None
    quiet_models: Mapping[str, Duration] | str | None
    repeat_limit: int | str | None
    repeat_exempt: Collection[str] | str | None
    observe_only: bool | str


class Limits(BaseModel):
    """What one run may override. Fields left out are inherited from the supervisor's settings.

    A duration is given as seconds, a `timedelta` or text such as "30m". It reads as float
    seconds, with None for off.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    idle_timeout: Seconds = 1800.0
    progress_timeout: Seconds = None
    idle_warning: Seconds = None
    notify_interval: Seconds = 600.0
    startup_timeout: Seconds = None
    total_timeout: Seconds = None
    queue_timeout: Seconds = None
    first_token_timeout: Seconds = None
    call_idle_timeout: Seconds = None
    tool_idle_timeout: Seconds = None
    hedge_after: Seconds = None
    interrupt_grace: Wait = 5.0
    terminate_grace: Wait = 5.0
    kill_wait: Wait = 5.0
    poll_interval: Seconds = None
    max_iterations: Count = None
    quiet_tools: SecondsByName = None
    quiet_models: SecondsByName = None
    repeat_limit: Count = None
    repeat_exempt: ToolNames = ()
    observe_only: Switch = False

    def __init__(self, **values: Unpack[LimitValues]) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = problem["loc"][0]
            if problem["type"] == "extra_forbidden":
                known = ", ".join(Limits.model_fields)
                raise ConfigError(f"Limits has no field {key!r}; it has {known}") from None
            why = problem["msg"].removeprefix("Value error, ")
            value = shown(problem["input"])
            raise ConfigError(f"Limits argument {key} is {value}: {why}") from None

    @model_validator(mode="after")
    def _derive(self) -> Self:
        # Written past pydantic, so that `model_fields_set` keeps to what was chosen.
        idle = self.idle_timeout
        steps = (self.first_token_timeout, self.call_idle_timeout, self.tool_idle_timeout)
        derived = {
            # It leaves room for the longest step, and for a retry of that.
            "progress_timeout": idle and 2 * max(filter(None, (idle, *steps))),
            "idle_warning": idle and idle / 2,
            "hedge_after": idle and min(idle / 2, LONGEST_DEFAULT),
        }
        self.__dict__.update({k: v for k, v in derived.items() if k not in self.model_fields_set})
        return self

    @property
    def stop_budget(self) -> float:
        """The longest that stopping a run takes, in seconds."""
        return self.interrupt_grace + self.terminate_grace + self.kill_wait + CONFIRM_TIME


def progress_warning(limits: Limits) -> float | None:
    """It is the share of `progress_timeout` that `idle_warning` is of `idle_timeout`."""
    idle, warning, progress = limits.idle_timeout, limits.idle_warning, limits.progress_timeout
    if progress is None or (warning is None and "idle_warning" in limits.model_fields_set):
        return None
    return progress * warning / idle if idle and warning else progress / 2


def chosen(limits: Limits) -> dict[str, Any]:
    """The limits that someone set, without defaults and derived values."""
    given = limits.model_fields_set
    return {field: getattr(limits, field) for field in Limits.model_fields if field in given}


def chosen_json(limits: Limits) -> dict[str, Any]:
    """Like `chosen`, as JSON that the constructor takes back."""
    return limits.model_dump(include=limits.model_fields_set)


class Plan:
    """The limits of a run after merging, and where each came from. Runs share these."""

    def __init__(
        self,
        settings: Limits,
        origins: Mapping[str, Origin],
        overrides: Mapping[str, Any],
        *,
        handshake: bool,
        templates: Templates = (),
        retry_hint: str | None = None,
        config_hint: bool = True,
    ) -> None:
        self.words, self.config_hint = Catalogue(templates), config_hint
        self.retry_hint = retry_hint
        """A hint that the settings chose over the catalogue's. It is no template."""
        values: dict[str, Any] = {"startup_timeout": HANDSHAKE_TIMEOUT} if handshake else {}
        limits = self.limits = Limits(**(values | chosen(settings) | dict(overrides)))
        self.origins = {**origins, **{field: Origin("argument", field) for field in overrides}}
        self.shortest_silence = _least(
            limits.idle_timeout, limits.progress_timeout, limits.startup_timeout
        )
        self.shortest_limit = _least(self.shortest_silence, limits.total_timeout)
        self.first_judging = _least(self.shortest_limit, limits.poll_interval)
        notices = (limits.idle_warning, progress_warning(limits), limits.notify_interval)
        self.first_look = _least(self.first_judging, *notices)
        self.scope_limits = ScopeLimits(
            first_token=_step_limit(limits, "first_token_timeout"),
            call_idle=_step_limit(limits, "call_idle_timeout"),
            tool_idle=_step_limit(limits, "tool_idle_timeout"),
            idle_timeout=limits.idle_timeout or inf,
            hedge_after=None if limits.observe_only else limits.hedge_after,
            only_observes=limits.observe_only,
            notes=_model_notes(limits, self.words),
            quiet_tools=limits.quiet_tools,
            quiet_models=limits.quiet_models,
            hidden_quiet_for=hidden_quiet_for(limits.idle_timeout),
            max_iterations=limits.max_iterations,
            repeat_limit=limits.repeat_limit,
            repeat_exempt=limits.repeat_exempt,
            shortest_silence=self.shortest_silence or inf,
            first_look=self.first_look or inf,
        )


def _model_notes(limits: Limits, words: Catalogue) -> ModelNotes:
    late_at = _LATE * (limits.total_timeout or inf)
    return ModelNotes(
        repeating=words("note_repeating", count=warning_length(limits.repeat_limit or 0)),
        late=words("note_late", duration=words.duration((limits.total_timeout or 0) * (1 - _LATE))),
        late_at=late_at,
        tool_stopped=words("note_tool_stopped"),
        turn_stopped=words("note_stopped"),
    )


def _step_limit(limits: Limits, field: str) -> StepLimit | None:
    seconds = getattr(limits, field)
    return None if seconds is None else StepLimit(seconds, field)


def _least(*durations: float | None) -> float | None:
    return min((seconds for seconds in durations if seconds is not None), default=None)
