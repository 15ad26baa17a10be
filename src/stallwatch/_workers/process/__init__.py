"""Agents that are programs.

command     what the gateway asks for, and what it gets back
worker      the run's side, on the event loop: pipes in, outcome out
child_worker  its part that tells whether anything is left, which isolated functions share
reporter    from a protocol's events to the tracker
on_output   the agent's text, on its way to the gateway's callback
child       the threads that launch, watch and stop one agent
launch      starting it, under a keeper or directly
executable  what to start for a script with no `#!` line, or a batch file
terminal    a pseudo-terminal for its output
watch       the paths whose changes are its progress
tree        the signal sequence, for a tree known only by pids and start times
adopted     a tool's own subprocess
pipes       reading and writing without blocking the loop
transcript  what is kept of the output, and the errors that quote it
"""
