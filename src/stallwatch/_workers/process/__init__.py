"""Agents that are programs.

command     what the gateway asks for, and what it gets back
worker      the run's side, on the event loop: pipes in, tracker and outcome out
protocols/  parsers from an agent's output to events, with no I/O
child       the threads that launch, watch and stop one agent
launch      starting it, under a keeper or directly
keeper      the Linux process that no descendant can get away from
tree        the signal sequence, for a tree known only by pids and start times
table       the machine's processes
adopted     a tool's own subprocess
pipes, tail and threads are what these read, keep and wait with.
"""

from stallwatch._workers.process.adopted import AdoptedProcess
from stallwatch._workers.process.command import Command, CommandResult
from stallwatch._workers.process.worker import ProcessWorker

__all__ = ["AdoptedProcess", "Command", "CommandResult", "ProcessWorker"]
