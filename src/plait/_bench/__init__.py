"""Times plait's back ends beside other libraries, and checks every result."""
