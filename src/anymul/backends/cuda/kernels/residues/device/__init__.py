"""The Triton and Gluon passes before and after the int8 products of residues."""
