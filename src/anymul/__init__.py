"""One fast, accurate matmul for any array, dtype and shape."""
