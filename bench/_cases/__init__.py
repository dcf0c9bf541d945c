"""What there is to run: the calls, and each implementation of them."""
