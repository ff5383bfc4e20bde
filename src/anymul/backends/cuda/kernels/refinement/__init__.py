"""Single elements of a product, and the search for each row's nearest columns."""
