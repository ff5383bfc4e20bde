"""What `anymul bench`, `explain` and `verify` do with targets other than plain products."""
