"""The tie between a child run and its parent. It belongs to the loop."""

from typing import TYPE_CHECKING

from stallwatch._runtime.spans import Kind, Span

if TYPE_CHECKING:
    from stallwatch._runtime.runner import Runner


class Tie:
    """Lists the child for the parent's stop, and shows it as a span on the parent's tracker."""

    def __init__(self, parent: "Runner", child: "Runner") -> None:
        self.parent = parent
        self._child = child
        self._span: Span | None = None
        if parent.children is None:
            parent.children = {}
        parent.children[child] = None

    def queued(self) -> None:
        # A wait, which has a limit: two parents can each have a child queued behind the other.
        self._show(Kind.WAIT, "a child run to start")

    def started(self) -> None:
        self._show(Kind.CHILD, "")

    def cut(self) -> None:
        assert self.parent.children is not None
        del self.parent.children[self._child]
        if self._span is not None:
            self._span.close(failed=self._child.reason is not None)
        self.parent.changed()

    def _show(self, kind: Kind, name: str) -> None:
        last, self._span = self._span, self.parent.tracker._open(kind, name)
        if last is not None:
            last.close(failed=False)
