"""A tiny random Parakeet."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, ParakeetForTDT, ParakeetTDTConfig

from support.checkpoints import tiny

BANDS = 24
LETTERS = "abcdefgh"
PIECES = ["<unk>", ".", *LETTERS, *(f"▁{letter}" for letter in LETTERS), "<blank>"]
BLANK = len(PIECES) - 1


def write(out, **encoder):
    """Writes the checkpoint, and returns its model."""
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(PIECES)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<blank>"])
    sizes = {"hidden_size": 40, "intermediate_size": 56, "subsampling_conv_channels": 12}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_mel_bins": BANDS}
    config = ParakeetTDTConfig(
        vocab_size=len(PIECES),
        blank_token_id=BLANK,
        pad_token_id=0,
        decoder_hidden_size=24,
        encoder_config=sizes | encoder,
    )
    model = ParakeetForTDT(config).eval()
    tiny.randomize(model, seed=0)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.uniform_(0.5, 1.5, generator=torch.manual_seed(0))
        head = model.joint.head
        head.weight -= head.weight.mean(1, keepdim=True)  # Or ReLU's mean would choose the token.
        head.weight *= 50
    durations = range(len(PIECES), len(PIECES) + len(config.durations))
    model.generation_config = GenerationConfig(
        decoder_start_token_id=BLANK, pad_token_id=0, suppress_tokens=list(durations)
    )
    model.save_pretrained(out)
    tokenizer.save(str(out / "tokenizer.json"))
    return model
