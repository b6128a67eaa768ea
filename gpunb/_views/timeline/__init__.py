"""The timeline as text, as a matplotlib figure, and live."""
