"""Downloads a SmolLM2 model and saves it as GGUF, for llama.cpp: llama_model.py NAME FILE

llama.cpp's own converter needs PyTorch, which is a gigabyte more to install.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (It teaches numpy the bfloat16 that the weights are stored in.)
import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def add_shape(writer, config):
    for add, key in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[key])


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = [token for token, _ in sorted(tokenizer["model"]["vocab"].items(), key=lambda t: t[1])]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer, folder, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in load_file(folder / "model.safetensors").items():
        weights = weights.astype(numpy.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Transformers rotates row i of a head with row i + head / 2, and llama.cpp rotates
            # neighbours. So the two halves of each head are interleaved.
            starts = range(0, len(weights), head)
            weights = weights[[s + i // 2 + i % 2 * head // 2 for s in starts for i in range(head)]]
        # Eight bits a weight make the model fast enough on one thread.
        kind = gguf.GGMLQuantizationType["Q8_0" if weights.ndim > 1 else "F32"]
        name = names[name.removesuffix(".weight")] + ".weight"
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)


def main(model, target):
    (folder,) = {Path(hf_hub_download(model, name)).parent for name in FILES}
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
