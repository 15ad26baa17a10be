import asyncio

from stallwatch._store.sqlite.leases import SqliteLeases


def test_a_queue_timeout_in_an_outage_names_the_store(cli, monkeypatch):
    monkeypatch.setattr(SqliteLeases, "exchange", lambda *_: asyncio.Event().wait())
    line = cli.refusal(124, "run", "--session", "s", "--queue-timeout", "0.1", "--", "true")
    assert line.endswith("waiting for the store to answer (--queue-timeout).")
