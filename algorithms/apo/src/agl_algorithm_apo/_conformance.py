"""Model selection's kit for agl-conformance."""

title = "select"
settings = {"models": ["other"], "target": 0.0}
