"""Loading, saving and running a Hugging Face model: what the learner and the sampler share."""
