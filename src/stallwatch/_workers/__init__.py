"""The ways to execute and stop an agent, behind the interface in `base`."""
