"""The Gluon code of the unaligned kernel."""
