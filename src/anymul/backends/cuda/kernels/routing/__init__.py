"""What surrounds the grouped products in a mixture of experts."""
