"""Every result, as a frozen dataclass."""
