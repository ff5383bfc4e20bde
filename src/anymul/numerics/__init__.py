"""The arithmetic behind the fast recipes, as data: split terms, int8 slices and CRT bases."""
