"""The CUDA driver: cards, contexts, copies and launches."""
