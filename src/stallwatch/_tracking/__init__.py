"""The agent's side: what it reports, and how it learns that it should stop. Knows no run."""
