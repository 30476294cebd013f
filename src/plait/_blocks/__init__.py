"""`BlockTensor`, its layout and its sectors."""
