"""From CUDA C++ to control-flow graphs. Nothing here depends on a launch."""
