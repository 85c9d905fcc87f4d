"""The engine's kit for agl-conformance, which gives it a scripted server."""

title = "litellm"
library = "litellm"
