"""From a validated call to its launches: requests, the plan cache, and the launch itself."""
