"""Products with a quantised B, which is decoded in the portable main loop or by a pass before any other."""
