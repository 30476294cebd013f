"""What makes a library's factorisation safe to use: scaling before it, and checks after it."""
