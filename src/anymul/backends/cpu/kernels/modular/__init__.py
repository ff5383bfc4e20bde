"""Exact products modulo a number."""
