"""Settings: their declarations, validation, config files and defaults."""
