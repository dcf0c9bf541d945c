"""Which configuration each pooling algorithm takes untuned, and which others the tuner tries."""
