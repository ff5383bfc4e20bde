"""The Gluon code of the Hopper kernel. `main_loop` draws the pipeline."""
