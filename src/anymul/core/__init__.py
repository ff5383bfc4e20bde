"""What every layer shares: dtypes, views and problems, NumPy's shape rules, options and epilogues."""
