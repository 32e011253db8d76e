"""Training: the store, the loop and its engines. `launch` starts the processes that run them."""
