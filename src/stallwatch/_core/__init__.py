"""Rules and values. Nothing here does I/O or needs an event loop."""
