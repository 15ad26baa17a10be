"""A Python function in an interpreter of its own.

On both sides:
    function    what the gateway asks for
    wire        the messages between the two
    parcels     pickling, a piece at a time
In the gateway:
    worker      the run's side, on the event loop
    sender      the thread that writes to the child
    replay      from the child's reports to the run's journal
    question    asking the child to look, before a verdict
    dumps       faulthandler's stacks
In the child, which must not load pydantic, structlog or yaml:
    main        from its start to the function's result
    forwarding  the journal that reports to the gateway
    local_run   what a run does for its agent: callbacks, followed agents, cuts, the interrupt
    looks       errands, probes, and the answer to the gateway's question
"""
