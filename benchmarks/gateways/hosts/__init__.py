"""One module for each host. It runs in that host's own venv, as `python -m`."""
