"""The contract of base.py, written as plainly as it can be, for the stores to be compared with."""

import itertools
from dataclasses import dataclass, field, replace

from stallwatch._store import ACTIVE, Ticket
from stallwatch._store.base import DORMANT_LIFE


class ModelRecords:
    def __init__(self):
        self.now, self.rows, self.ended = 0.0, {}, {}

    def write(self, rows):
        for new in rows:
            old = self.rows.get(new.run_id)
            if old and new.revision < old.revision:
                continue
            if old and old.state != ACTIVE:
                liveness = "exited" if old.liveness == "exited" else new.liveness
                rest = old if new.state == ACTIVE else new
                new = replace(rest, state=old.state, reason=old.reason, liveness=liveness)
            self.rows[new.run_id] = new
            if new.state != ACTIVE:
                self.ended.setdefault(new.run_id, self.now)
        meant = {row.run_id: (row.state, row.reason) for row in rows}
        return [
            row
            for id, row in self.rows.items()
            if id in meant and row.state != ACTIVE and (row.state, row.reason) != meant[id]
        ]

    def finish(self, row, state, reason, liveness):
        old = self.rows.get(row.run_id)
        if not old or old.state != ACTIVE or old.revision != row.revision:
            return False
        self.write([replace(old, state=state, reason=reason, liveness=liveness)])
        return True

    def latest(self, session):
        return {row.session: row for row in self.rows.values()}.get(session)

    def overview(self):
        return [
            row
            for row in self.rows.values()
            if (row.state == ACTIVE if row.session is None else row is self.latest(row.session))
        ]

    def active(self):
        return [row for row in self.rows.values() if row.state == ACTIVE]

    def prune(self, age):
        old = [id for id, ended in self.ended.items() if self.now - ended > age]
        for id in old:
            del self.rows[id], self.ended[id]
        return len(old)


@dataclass
class _Owner:
    expires: float = 0.0
    is_new: bool = True
    news: list = field(default_factory=list)
    told: set = field(default_factory=set)


@dataclass
class _Place:
    owner: str
    ticket: Ticket


class ModelLeases:
    def __init__(self):
        self.now, self.owners, self.places = 0.0, {}, []

    def exchange(self, name, ttl, leave, join):
        owner = self.owners.setdefault(name, _Owner())
        owner.expires = self.now + ttl
        self.places = [p for p in self.places if not (p.owner == name and p.ticket.id in leave)]
        self._settle()
        for ticket in join:
            if ticket.id in leave or any(id == ticket.id for id, _ in owner.told):
                continue
            place, ahead = _Place(name, ticket), self._live(ticket.session)
            if ahead and ticket.if_busy == "reject":
                self._tell(place, "busy")
                continue
            for other in ahead if ticket.if_busy == "replace" else []:
                self._tell(other, "superseded")
            if ahead:
                self._tell(place, "waiting")
            self.places.append(place)
            self._settle()

    def hear(self, name):
        """A reply that arrived: whether the generation is new, and the news."""
        owner = self.owners[name]
        heard, owner.is_new, owner.news = (owner.is_new, owner.news), False, []
        return heard

    def cancel(self, session):
        for place in self._live(session):
            self._tell(place, "requested")
        return self.line(session)

    def line(self, session):
        return [place.ticket.id for place in self._live(session)]

    def held(self):
        firsts = [place for place in self._firsts() if self._is_live(place.owner)]
        return sorted((place.ticket.session, place.ticket.is_lock) for place in firsts)

    def drop(self, *names):
        self.places = [place for place in self.places if place.owner not in names]
        self.owners = {name: owner for name, owner in self.owners.items() if name not in names}
        for place in self._firsts():
            self._tell(place, "granted")

    def _settle(self):
        in_the_way = [
            ahead.owner
            for ahead, behind in itertools.combinations(self.places, 2)
            if ahead.ticket.session == behind.ticket.session
            and ahead.owner != behind.owner
            and not self._is_live(ahead.owner)
        ]
        stale = [name for name, o in self.owners.items() if self.now - o.expires > DORMANT_LIFE]
        self.drop(*in_the_way, *stale)

    def _firsts(self):
        return {place.ticket.session: place for place in reversed(self.places)}.values()

    def _is_live(self, name):
        return self.owners[name].expires > self.now

    def _live(self, session):
        return [p for p in self.places if p.ticket.session == session and self._is_live(p.owner)]

    def _tell(self, place, kind):
        owner, news = self.owners[place.owner], (place.ticket.id, kind)
        if news not in owner.told:
            owner.told.add(news)
            owner.news.append(news)
