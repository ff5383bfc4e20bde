"""`anymul bench distances`: neighbours, distances and semirings, beside the libraries that people use."""
