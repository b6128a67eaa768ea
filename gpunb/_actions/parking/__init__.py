"""``park()`` and ``resume()``: all of the process's CUDA state goes to RAM, and comes back where it was."""
