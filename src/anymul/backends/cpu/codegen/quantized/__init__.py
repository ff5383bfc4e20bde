"""Decoding a quantised operand in generated code."""
