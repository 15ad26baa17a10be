"""The fault matrix. Isolated functions import `agents`, so this file imports nothing."""
