"""Stands in for `vllm serve`, whose build is too slow for CI. It runs in vLLM's own environment.

vLLM's own classes parse its flags and requests, and build its replies. Transformers samples.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import llguidance
import llguidance.hf
import peft
import torch
import transformers
from vllm.entrypoints.common.cli_args import (
    FlexibleArgumentParser,
    make_arg_parser,
    validate_parsed_serve_args,
)
from vllm.entrypoints.openai.completion import protocol
from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelList, UsageInfo
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.v1.structured_output.backend_guidance import serialize_guidance_grammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

flags = make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[2:])
validate_parsed_serve_args(flags)
BASE = flags.model_tag
tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
(ARCHITECTURE,) = transformers.AutoConfig.from_pretrained(BASE).architectures
models = {BASE: getattr(transformers, ARCHITECTURE).from_pretrained(BASE)}
names_ever = set()


def strictly(kind, body):
    """vLLM would ignore a field that it does not know."""
    assert not (unknown := set(body) - set(kind.model_fields)), f"unknown fields {unknown}"
    return kind.model_validate(body)


def list_models(_):
    limit = models[BASE].config.get_text_config().max_position_embeddings
    limit = limit if flags.max_model_len in (None, -1) else flags.max_model_len
    cards = [ModelCard(id=BASE, root=BASE, max_model_len=limit)]
    return ModelList(data=cards + [ModelCard(id=n, parent=BASE) for n in models if n != BASE])


def load(body):
    request = strictly(LoadLoRAAdapterRequest, body)
    assert flags.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    assert request.lora_name not in names_ever, "its prefix cache would hold the old weights' work"
    names_ever.add(request.lora_name)
    base = getattr(transformers, ARCHITECTURE).from_pretrained(BASE)
    model = peft.PeftModel.from_pretrained(base, request.lora_path)
    config = model.peft_config["default"]
    assert max([config.r, *config.rank_pattern.values()]) <= flags.max_lora_rank
    if config.target_parameters:
        assert flags.enable_mixed_moe_lora_format and request.is_3d_lora_weight
    ignored = os.environ.get("STAND_IN_IGNORES_ADAPTERS")
    models[request.lora_name] = models[BASE] if ignored else model


def unload(body):
    del models[strictly(UnloadLoRAAdapterRequest, body).lora_name]


@torch.inference_mode()
def sample(request, params, index):
    ids, logprobs, matcher, reason = [], [], None, "length"
    draws = torch.Generator().manual_seed((params.seed or 0) + index)
    if wanted := params.structured_outputs:
        kind = StructuredOutputOptions.GRAMMAR if wanted.grammar else StructuredOutputOptions.JSON
        grammar = serialize_guidance_grammar(kind, wanted.grammar or json.dumps(wanted.json))
        matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), grammar)
    while len(ids) < params.max_tokens and reason == "length":
        raw = models[request.model](torch.tensor([request.prompt + ids])).logits[0, -1]
        scores = raw / (params.temperature or 1)
        if matcher:
            scores[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
        if params.top_k > 0:
            scores[scores < scores.topk(params.top_k).values[-1]] = -torch.inf
        if params.top_p < 1:
            ranked, order = scores.softmax(0).sort(descending=True)
            scores[order[1:][ranked.cumsum(0)[:-1] >= params.top_p]] = -torch.inf
        drawn = scores.softmax(0).multinomial(1, generator=draws)
        ids.append(token := int(drawn if params.temperature else scores.argmax()))
        reported = scores if flags.logprobs_mode == "processed_logprobs" else raw
        logprobs.append(float(reported.log_softmax(0)[token]))
        if matcher:
            matcher.consume_token(token)
        ends = [*params.stop_token_ids, tokenizer.eos_token_id]
        if token in ends or any(s in tokenizer.decode(ids) for s in params.stop):
            reason = "stop"
    return protocol.CompletionResponseChoice(
        index=index,
        text=tokenizer.decode(ids),
        finish_reason=reason,
        logprobs=None
        if params.logprobs is None
        else protocol.CompletionLogProbs(token_logprobs=logprobs),
        token_ids=ids if request.return_token_ids else None,
        prompt_token_ids=request.prompt if request.return_token_ids else None,
    )


def complete(body):
    request = strictly(protocol.CompletionRequest, body)
    params = request.to_sampling_params(request.max_tokens)
    choices = [sample(request, params, index) for index in range(params.n)]
    return protocol.CompletionResponse(model=request.model, choices=choices, usage=UsageInfo())


ROUTES = {
    "/health": lambda _: None,
    "/v1/models": list_models,
    "/v1/completions": complete,
    "/v1/load_lora_adapter": load,
    "/v1/unload_lora_adapter": unload,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        key = os.environ.get("VLLM_API_KEY")
        try:
            assert not key or self.headers["Authorization"] == f"Bearer {key}"
            reply = ROUTES[self.path](body)
            status, text = 200, reply.model_dump_json() if reply else "Success"
        except Exception as error:
            status, text = 400, repr(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET


HTTPServer.request_queue_size = 256
HTTPServer((flags.host, flags.port), Handler).serve_forever()
