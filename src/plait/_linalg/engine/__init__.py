"""Records a method's statements once, fuses them into passes, and runs those on the host or a GPU."""
