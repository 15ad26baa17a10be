"""What runs on the event loop: the supervisor and its parts."""
