"""The default store: one file."""
