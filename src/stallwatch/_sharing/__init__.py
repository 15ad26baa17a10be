"""What processes share through a store: records of runs, sessions, and the reaper."""
