"""The soak. Isolated functions import `agents`, so this file imports nothing."""
