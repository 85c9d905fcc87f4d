"""Where a run is kept: its store and its folder."""
