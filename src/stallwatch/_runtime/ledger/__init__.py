"""A supervisor's dealings with its store: records of runs, and sessions shared among processes."""
