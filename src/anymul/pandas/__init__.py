"""anymul on pandas objects."""
