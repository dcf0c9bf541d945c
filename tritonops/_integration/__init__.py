"""What makes a definition a public function and a custom op: torch.library, autograd, autocast, DTensor."""
