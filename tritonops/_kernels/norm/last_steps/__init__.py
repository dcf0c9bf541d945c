"""What can follow the epilogue where a program holds whole rows: a rotation or a quantization."""
