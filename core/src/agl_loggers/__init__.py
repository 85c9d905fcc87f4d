"""Sends each step's metrics to TensorBoard or to Weights & Biases."""

from agl.plugin import hookimpl


@hookimpl
def agl_loggers() -> dict[str, str]:
    return {
        "tensorboard": "agl_loggers._tensorboard:TensorBoard",
        "wandb": "agl_loggers._wandb:WandB",
    }
