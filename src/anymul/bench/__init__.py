"""The scoreboard: products checked, then timed through the public call beside other libraries.

`cases` and `suites` say what to multiply, a `Rig` holds what differs between devices, `runner`
takes a case through its check and its race, and `report` prints the outcome.

`programs` and `new_shapes` time what a warm, repeated product hides, each in fresh `processes`.
"""
