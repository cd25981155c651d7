"""Differential privacy for whole clients, and the attack that shows what an upload gives away."""
