"""The engine's kit for agl-conformance. The model is the server's: give it with `--set model=`."""

title = "tinker"
library = "tinker"
# The suite samples at 0.7, which the engine would otherwise refuse to train on.
settings = {"learning_rate": 3e-3, "lora_rank": 4, "any_temperature": True}
unsupported = {"json-output": "Tinker cannot constrain sampling, so such a request is refused"}
