"""Plans, and choosing among the back ends' candidates."""
