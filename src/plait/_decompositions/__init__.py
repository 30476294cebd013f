"""`svd` and `qr` of dense arrays and of block tensors."""
