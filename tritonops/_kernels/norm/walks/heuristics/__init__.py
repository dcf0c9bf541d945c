"""Which configuration each algorithm takes untuned, and which others the tuner tries. Any of them is right."""
