"""A tiny random Whisper, whose windows last two seconds."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import WhisperConfig, WhisperForConditionalGeneration

from support.checkpoints import tiny

ROWS = 100
CONTROL = "endoftext startoftranscript en de translate transcribe startofprev nospeech notimestamps"
IDS = {name: 256 + index for index, name in enumerate(CONTROL.split())}
FIRST_TIME = IDS["notimestamps"] + 1
HEADS = [[1, 0], [1, 1]]


def write(out, **changes):
    tokenizer = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in IDS])
    tokenizer.add_tokens([f"<|{row / 50:.2f}|>" for row in range(ROWS + 1)])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = WhisperConfig(
        vocab_size=tokenizer.get_vocab_size(),
        d_model=32,
        num_mel_bins=40,
        max_source_positions=ROWS,
        max_target_positions=48,
        decoder_start_token_id=IDS["startoftranscript"],
        **{f"{name}_token_id": IDS["endoftext"] for name in ("pad", "bos", "eos")},
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
    )
    config.update(changes)
    model = WhisperForConditionalGeneration(config)
    tiny.randomize(model, seed=0)
    with torch.no_grad():
        model.model.decoder.layer_norm.weight.normal_(0, 0.4, generator=torch.manual_seed(0))
    model.save_pretrained(out)
    tokenizer.save(str(out / "tokenizer.json"))
    generation = {"is_multilingual": True, "alignment_heads": HEADS, "suppress_tokens": [3, 4]}
    generation |= {"begin_suppress_tokens": [IDS["endoftext"]], "max_initial_timestamp_index": 20}
    (out / "generation_config.json").write_text(json.dumps(generation))
