"""The pool core: everything that runs once per allocation, compiled into ``native``."""

import pkgutil

# Lets a checkout, imported from its root, find the module that `pip install .` built.
__path__ = pkgutil.extend_path(__path__, __name__)
