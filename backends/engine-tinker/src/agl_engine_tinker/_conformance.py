"""The engine's kit for agl-conformance. The model is the server's: give it with `--set model=`."""

title = "tinker"
library = "tinker"
temperature = 1.0  # Tinker scores at no other
settings = {"learning_rate": 3e-3, "lora_rank": 4}
unsupported = {"json-output": "Tinker cannot constrain sampling, so such a request is refused"}
