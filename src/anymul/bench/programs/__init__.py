"""Unchanged PyTorch programs whose shapes change on every step, timed plain and under `accelerate()`.

`catalogue` names the programs, and `transformer_models`, `networks` and `numerical` hold their code. `child`
times one program in a fresh process, `runner` starts those processes, and `report` prints the outcome.
"""
