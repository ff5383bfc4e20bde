"""From a call to a launch: the plan cache, kernel selection, and panels that bound scratch memory."""
