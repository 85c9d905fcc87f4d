"""Triplets and their gradients, as the inputs of Tinker's built-in losses."""

from collections.abc import Sequence

from tinker import types

from agl.plugin import EngineError, Triplet


def weighted(triplet: Triplet, gradient: Sequence[float]) -> types.Datum:
    """`cross_entropy` is `-sum(weight * logprob)`, so these weights give it our gradient."""
    return _datum(triplet, weights=[-each for each in gradient])


def for_averaging_server(
    triplet: Triplet, gradient: Sequence[float], logprobs: Sequence[float], batch_size: int
) -> types.Datum:
    """The same gradient through `importance_sampling`, whose ratios are 1 at these `logprobs`.

    SkyRL's JAX backend divides a sequence's loss by `max(sum(weights), 1e-9)`, and a step by its
    number of sequences. As weights, a good reply's advantage would cancel, and a bad one's would
    grow a billionfold. So the weights here sum to 1, and the advantages undo both divisions.
    """
    tokens = len(gradient)
    advantages = [-each * tokens * batch_size for each in gradient]
    return _datum(triplet, weights=[1 / tokens] * tokens, advantages=advantages, logprobs=logprobs)


def _datum(triplet: Triplet, **per_response_token: Sequence[float]) -> types.Datum:
    if triplet.images:
        raise EngineError("a call holds an image, and the tinker engine takes only text")
    ids, prompt = [*triplet.prompt_ids, *triplet.response_ids], len(triplet.prompt_ids)
    shape = [len(ids) - 1]
    inputs = {"target_tokens": types.TensorData(data=ids[1:], dtype="int64", shape=shape)}
    for name, values in per_response_token.items():
        padded = [0.0] * (prompt - 1) + list(values)
        inputs[name] = types.TensorData(data=padded, dtype="float32", shape=shape)
    return types.Datum(model_input=types.ModelInput.from_ints(ids[:-1]), loss_fn_inputs=inputs)
