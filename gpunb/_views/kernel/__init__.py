"""The checker's report, its pictures, and the widget that steps through a block."""
