"""Every function beyond the plain product, through every array library, beside the user's own way."""
