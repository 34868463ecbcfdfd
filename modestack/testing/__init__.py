"""Tools for testing modes on devices and ranks that the machine may not have."""
