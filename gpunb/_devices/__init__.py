"""What devices exist and how full they are. Nothing here starts the CUDA driver or makes a context."""
