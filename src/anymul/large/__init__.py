"""Products larger than the device (`offload`), than memory (`files`) and than one machine (`dask`).

Where any of them cuts K, `blocks` sums the pieces.
"""
