"""Inline PTX for what Triton cannot express."""
