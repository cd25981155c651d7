"""Clients that are slow, absent or unreliable, on a virtual clock. Nothing here trains or sleeps."""
