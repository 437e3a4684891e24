"""Checks that static graphs equal the model, and that the compiler can take them."""
