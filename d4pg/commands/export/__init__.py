"""Writing a policy in the formats of other runtimes. Private."""
