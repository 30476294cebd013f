"""Single calls, which start with the least preparation and get more as their loop repays it."""
