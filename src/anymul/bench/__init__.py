"""The scoreboard: products checked, then timed through the public call beside other libraries.

`cases` and `suites` say what to multiply, a `Rig` holds what differs between devices, `timing` runs the
race, `runner` takes a case through all of it, and `report` prints the outcome.
"""
