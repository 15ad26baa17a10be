"""A chat gateway whose agent is supervised by stallwatch."""
