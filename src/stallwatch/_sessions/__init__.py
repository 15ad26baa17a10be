"""Whose turn it is: sessions, slots and `lock()`. All of it belongs to the event loop."""
