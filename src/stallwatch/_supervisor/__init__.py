"""What a gateway calls, and the wiring of the packages behind it."""
