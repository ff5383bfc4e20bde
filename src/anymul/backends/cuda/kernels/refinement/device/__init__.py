"""The Triton programs that round points, compute single elements and select neighbours."""
