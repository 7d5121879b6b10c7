"""Array algorithms on trees. They know nothing of NumPyro, names or files."""
