"""A tiny random Parakeet."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, ParakeetForTDT, ParakeetTDTConfig

from glisk.models.audio.features import nemo_mel
from support.checkpoints import tiny
from support.checkpoints.audio_families import audio

BANDS = 24
LETTERS = "abcdefgh"
PIECES = ["<unk>", ".", *LETTERS, *(f"▁{letter}" for letter in LETTERS), "<blank>"]
BLANK = len(PIECES) - 1


@torch.no_grad()
def _centre_logits(model):
    """Leaves the choice of tokens to the sound. Random biases would always choose the same."""
    head, seen = model.joint.head, []
    features = torch.tensor(nemo_mel(audio(4).samples, BANDS)[None])
    with head.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten())):
        for _ in range(3):
            model.generate(features, attention_mask=torch.ones(1, 400).long(), max_new_tokens=60)
            head.bias.copy_(-head.weight @ torch.stack(seen).mean(0))
    head.bias[len(PIECES)] -= 0.5  # transformers never leaves a frame whose duration stays 0.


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
    config.hidden_size = sizes["hidden_size"]
    tiny.randomize(model, seed=0)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.uniform_(0.5, 1.5, generator=torch.manual_seed(0))
    durations = range(len(PIECES), len(PIECES) + len(config.durations))
    model.generation_config = GenerationConfig(
        decoder_start_token_id=BLANK, pad_token_id=0, suppress_tokens=list(durations)
    )
    _centre_logits(model)
    model.save_pretrained(out)
    tokenizer.save(str(out / "tokenizer.json"))
    return model
