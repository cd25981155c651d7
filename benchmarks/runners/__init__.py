"""The parts of `versus.py`. Peers import from here too, so this file imports nothing."""
