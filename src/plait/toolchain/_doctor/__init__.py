"""What is installed, what is broken, and how to mend it."""
