"""Tiny random checkpoints of CLIP and SigLIP, and transformers' vectors from them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.checkpoints import tiny

LENGTH = 40
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
IDS = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
KINDS = {
    "clip": ({"image_size": 32}, {"size": {"shortest_edge": 32}, "crop_size": 32}),
    "siglip": ({"image_size": 32}, {"size": {"height": 32, "width": 32}}),
    "siglip2": ({"num_patches": 16}, {"patch_size": 8, "max_num_patches": 24}),
}
PROCESSORS = {"clip": "CLIP", "siglip": "Siglip", "siglip2": "Siglip2"}


def write(kind, out):
    vision, pixels = KINDS[kind]
    text = SIZES | IDS | {"vocab_size": 259, "max_position_embeddings": LENGTH}
    more = {"projection_dim": 24} if kind == "clip" else {}
    vision = SIZES | vision | {"patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **more)
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data = torch.zeros(1)
    tiny.randomize(model, seed=0)
    if kind == "clip":
        model.logit_scale.data = torch.tensor(0.0)
    model.save_pretrained(out)
    getattr(transformers, f"{PROCESSORS[kind]}ImageProcessorPil")(**pixels).save_pretrained(out)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_special_tokens(["<pad>", "<bos>", "<eos>"])
    layout = "<bos> $A <eos>" if kind == "clip" else "$A <eos>"
    specials = [("<bos>", 257), ("<eos>", 258)]
    tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=specials)
    tokenizer.save(str(out / "tokenizer.json"))
    named = {
        "pad_token": "<pad>",
        "eos_token": "<eos>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (out / "tokenizer_config.json").write_text(json.dumps(named))
    return out


@torch.no_grad()
def reference(folder, texts, pictures):
    """Returns the vectors of the texts and then of the pictures, each of length 1."""
    model = transformers.AutoModel.from_pretrained(folder).eval()
    length = model.config.text_config.max_position_embeddings
    if (
        model.config.model_type == "siglip2"
    ):  # Its own class does this, but takes no other vocabulary.
        texts = [text.lower() for text in texts]
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt").input_ids
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    output = model(input_ids=ids, **processor(pictures, return_tensors="pt"))
    return torch.cat([output.text_embeds, output.image_embeds]).numpy()
