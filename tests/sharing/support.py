"""Steps that the tests of shared sessions have in common."""

from tests.support import Puppet, answer, until


async def running(supervisor, **options):
    agent = Puppet(stubborn=options.pop("stubborn", False))
    run = supervisor.start(agent, **{"session": "a", **options})
    await until(lambda: agent.tracker)
    return run, agent


async def queued(supervisor, events, agent=answer, **options):
    run = supervisor.start(agent, session="a", **options)
    await until(lambda: ("queued", run.id) in [(each.kind, each.run_id) for each in events])
    await supervisor.record("a")  # Returns when its ticket has reached the store.
    return run
