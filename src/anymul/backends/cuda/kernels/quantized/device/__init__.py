"""The GPU code of the Hopper kernel for quantised operands."""
