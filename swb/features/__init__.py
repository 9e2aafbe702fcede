"""What swb does. Each feature owns its events, its tables and its operations."""
