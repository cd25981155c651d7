"""Vertical federated learning: parties hold different columns of the same rows, and the server the labels."""
