"""Tiny random checkpoints on which a wrong position or mask moves logprobs by about 1 or more."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageFont
from safetensors.torch import load, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpLayer

from support.checkpoints.families import BYTES, TEXT, Family

QK_GAIN = 1.5  # Attention scores get a spread near QK_GAIN ** 2: peaked, not one-hot.
LOGIT_GAIN = 2.0  # Standard deviation of the logits.
# GLM's norms would make each branch as large as a text embedding, and its gated merger makes a
# image's embeddings 0.28 of that. An image token would be little but attention's output, which
# doubles any rounding, in transformers too. These give it the other families' proportions.
GLM_GAINS = {
    "post_self_attn_layernorm.weight": 0.5,
    "post_mlp_layernorm.weight": 0.5,
    "merger.down_proj.weight": 3.5,
}
GAINS = ("lambda_1", "lambda_2", "router.scale", "per_expert_scale")
EMBEDDINGS = ("position_embedding_table", "position_embeddings", "cls_token", "pos_embedding")
# Gemma 4's and DeepSeek's, which as they are made change nothing.
BUFFER_RANGES = {
    **dict.fromkeys(["input_min", "output_min"], (-2, -1)),
    **dict.fromkeys(["input_max", "output_max"], (1, 2)),
    "layer_scalar": (0.6, 0.9),
    "std_bias": (-5, 5),
    "std_scale": (0.5, 1.5),
    "e_score_correction_bias": (-0.2, 0.2),
}
ROUTING_SCORES = np.array([2, 1.5, -2, -2])  # Of four experts, of which two are chosen.
ADDS_TO_RESIDUAL = re.compile(
    r"layers\..*((o|out)_proj\.weight|down_proj(\.weight)?)$"
    r"|(merger.*linear_fc2|model\.mlp|projector\.linear_2)\."
)


def build_tokenizer(family: Family) -> Tokenizer:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + family.specials
    pieces += [left + right for left, right in family.merges]
    pieces += [f"<unused{i}>" for i in range(int(TEXT["vocab_size"]) - len(pieces))]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, list(family.merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(family.specials)
    if family.bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{family.bos} $A", special_tokens=[(family.bos, vocab[family.bos])]
        )
    return tokenizer


@torch.no_grad()
def randomize(model: Any, seed: int) -> None:
    """Give every parameter a value that matters: no zero biases, no unit norm weights."""
    gemma = model.config.model_type.startswith("gemma")
    # Gemma 4 has no 1 / sqrt(head size) in its attention, so its norms have to be that small.
    qk_gain = QK_GAIN / 2.4 if model.config.model_type.startswith("gemma4") else QK_GAIN
    width = model.config.get_text_config().hidden_size
    embed_std = width**-0.5 if gemma else 1.0  # Gemma multiplies embeddings by sqrt(width).
    for name, param in model.named_parameters():
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        # One stream per name, from NumPy: the values survive a reordering of modules.
        value = np.random.default_rng([seed, *name.encode()]).standard_normal(tuple(param.shape))
        if name.endswith("bias"):
            value *= 0.1
        elif name.endswith(("model.norm.weight", "ln_f.weight")):
            # Mixed signs stop a tied output head from echoing its input token for ever.
            value *= LOGIT_GAIN / (embed_std * width**0.5)
        elif name.endswith(("embed_tokens.weight", "word_embeddings.weight", "lm_head.weight")):
            value *= embed_std
            value[BYTES:] *= 0.25  # Greedy decoding should not pick EOS or a placeholder.
        elif name.endswith("sinks"):
            value += 3  # As much as a strong key scores.
        elif name.endswith("A_log"):
            value = value - 2.5  # Slow decay, so that a wrong state is still felt much later.
        elif "Norm" in owner or name.endswith(GAINS):
            value = 1 + 0.2 * value
        elif name.endswith("embed_tokens_per_layer.weight"):
            value /= model.config.get_text_config().hidden_size_per_layer_input ** 0.5
        elif owner == "Embedding" or name.endswith(EMBEDDINGS):
            value *= 0.5
        else:
            value /= np.sqrt(value.shape[-1] if "experts" in name else value[0].size)
        if name.endswith(
            tuple(f"{m}.weight" for m in ["q_proj", "k_proj", "qkv", "q_norm", "k_norm"])
        ):
            value *= qk_gain
        for ending, gain in GLM_GAINS.items():
            if name.endswith(ending):
                value *= gain
        if owner in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
            value -= 1  # These store the scale minus one.
        param.copy_(torch.from_numpy(value))
    for name, buffer in model.named_buffers():
        if bounds := BUFFER_RANGES.get(name.rpartition(".")[2]):
            value = np.random.default_rng([seed, *name.encode()]).uniform(
                *bounds, tuple(buffer.shape)
            )
            buffer.copy_(torch.tensor(value))


def mtp_head(model: Any) -> Any:
    """transformers' layer for multi-token prediction, with random weights, if there is one."""
    decoder = model.get_decoder()
    config = decoder.config
    if not any(
        getattr(config, key, 0) for key in ("mtp_num_hidden_layers", "num_nextn_predict_layers")
    ):
        return None
    last = config.num_hidden_layers - 1
    head = MtpLayer(config, type(decoder.layers[last]), type(decoder.norm), last)
    randomize(head, seed=1)
    return head.eval()


def draft_tensors(head: Any) -> dict[str, torch.Tensor]:
    """The head's tensors under their published names."""
    names = {"mtp_block": "layers.0", "eh_proj": "fc", "post_norm": "norm"}
    names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    prefix = "mtp"
    if head.config.model_type.startswith(("glm", "deepseek")):
        decoder = "model.language_model" if "glm" in head.config.model_type else "model"
        prefix = f"{decoder}.layers.{head.config.num_hidden_layers}"
        names = {"mtp_block": "", "post_norm": "shared_head.norm"}
    tensors = {}
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[".".join(filter(None, [prefix, names.get(module, module), rest]))] = tensor
    return tensors


@torch.no_grad()
def make_routing_decisive(model: Any) -> None:
    """A random router is often near a tie, and there any rounding swaps an expert. So four channels
    of the residual are given scores that no layer changes, in another order for each token, and the
    routers read mostly those, in another order in each layer.
    """
    count, rng = len(ROUTING_SCORES), np.random.default_rng(0)

    def shuffled(values):
        return torch.from_numpy(rng.permutation(values))

    for name, param in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            for row in param:
                row[:count] = shuffled(ROUTING_SCORES)
        elif name.endswith(("merger.linear_fc2.bias", "model.mlp.bias", "projector.linear_2.bias")):
            param[:count] = shuffled(ROUTING_SCORES)
        elif ADDS_TO_RESIDUAL.search(name):
            (param[:, :count] if param.ndim == 3 else param[:count]).zero_()
        elif name.endswith((".gate.weight", "e_score_correction_bias")):
            param *= 0.1
            if name.endswith("weight"):
                param[:, :count] = shuffled(np.eye(count))


def write(family: Family, out: Path, seed: int = 0, *, decisive: bool = False) -> None:
    out.mkdir(parents=True, exist_ok=True)
    config = family.files["config"]
    if decisive and family.without_ties:
        config.get("text_config", config).update(family.without_ties)
    (out / "config.json").write_text(json.dumps(config))
    takes_images = "vision_config" in config
    model = (AutoModelForImageTextToText if takes_images else AutoModelForCausalLM).from_config(
        AutoConfig.from_pretrained(out)
    )
    randomize(model, seed)
    if decisive and not family.without_ties:
        make_routing_decisive(model)
    model.save_pretrained(out)
    # save_pretrained restores the published names, except for this level of Gemma's SigLIP.
    weights = out / "model.safetensors"
    tensors = load(weights.read_bytes())
    if model.config.model_type == "gemma3":
        level = re.compile(r"^vision_tower\.(?!vision_model)")
        tensors = {level.sub("vision_tower.vision_model.", k): v for k, v in tensors.items()}
    if head := mtp_head(model):
        tensors |= draft_tensors(head)
    save_file(tensors, weights, metadata={"format": "pt"})
    write_settings(family, out)


def write_settings(family: Family, out: Path) -> None:
    extra = {
        "config": {"torch_dtype": "float32"},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    if font := family.files.get("video_preprocessor_config", {}).get("font"):
        (out / font).write_bytes(ImageFont.load_default(10).font_bytes)
        extra["video_preprocessor_config"] = {"font": str(out / font)}  # The oracle wants a path.
    for name, content in family.files.items():
        text = json.dumps(content | extra.get(name, {}), indent=2, sort_keys=True)
        (out / f"{name}.json").write_text(text + "\n")
    build_tokenizer(family).save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_text(family.template)
