"""Each rank's piece of the state, in memory that its agent owns and in another pod's. `taking` has the protocol."""
