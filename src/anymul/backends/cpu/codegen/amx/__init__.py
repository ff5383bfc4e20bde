"""Intel's Advanced Matrix Extensions (AMX): the instructions, and the primitives that use them."""
