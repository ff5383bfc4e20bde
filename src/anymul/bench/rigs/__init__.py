"""For each kind of device, the operands, peers and stopwatch that the scoreboard needs."""
