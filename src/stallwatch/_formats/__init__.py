"""From bytes to events, with no I/O."""
