"""See where your GPU memory goes. In a notebook, start with ``%load_ext gpunb``."""
