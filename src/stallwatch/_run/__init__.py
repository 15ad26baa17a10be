"""One run: its state, the poll loop and the stop. Knows no queue and no store."""
