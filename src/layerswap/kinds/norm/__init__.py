"""Batch norms."""
