"""Writes a Llama model folder as GGUF, for llama.cpp. Its own converter is not packaged."""

import json
from pathlib import Path

import gguf
import transformers


def write_gguf(model, tokenizer, path):
    config = transformers.AutoConfig.from_pretrained(model)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    weights = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    for name, weight in weights.named_parameters():
        weight = weight.detach()
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs
            weight = (
                weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
            )
        stored = weight.half() if weight.dim() == 2 else weight
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _add_tokenizer(writer, tokenizer):
    ids, kinds = range(len(tokenizer)), gguf.TokenType
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([kinds.CONTROL if id in added else kinds.NORMAL for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
