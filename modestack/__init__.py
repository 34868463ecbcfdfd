"""modestack."""
