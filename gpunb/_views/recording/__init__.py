"""A saved recording as a summary, a widget, a page, tables and exports."""
