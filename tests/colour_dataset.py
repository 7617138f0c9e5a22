"""Images of coloured squares, and image and text encoders that map each colour to one axis."""

from itertools import combinations

import numpy as np
import torch
from PIL import Image
from torch import nn

from tiny_clip import build_tokenizer
from trainers.backbones.interface import Backbone, TextTower

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
COLOURS |= {"pink": (1, 0, 1), "cyan": (0, 1, 1), "black": (0, 0, 0), "orange": (1, 0.5, 0)}
LABELLED_COLOURS = ("red", "green")
COLOUR_COMBINATIONS = [*combinations(COLOURS, 3)]
CONTEXT_LENGTH = 12


def write_colour_dataset(directory):
    """Write one image per colour triple, named after it, and a table of LABELLED_COLOURS."""
    (images := directory / "images").mkdir()
    lines, rng = ["file,tags"], np.random.default_rng(0)
    for colours in COLOUR_COMBINATIONS:
        squares = np.array([*map(COLOURS.get, colours), (1, 1, 1)]).reshape(2, 2, 3)
        pixels = squares.repeat(16, 0).repeat(16, 1) * 235 + rng.uniform(0, 20, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(images / (file := "-".join(colours) + ".png"))
        lines.append(f"{file},{'|'.join(c for c in colours if c in LABELLED_COLOURS) or 'plain'}")
    (table := directory / "labels.csv").write_text("\n".join(lines))
    return images, table


class _ColourSimilarity(nn.Module):
    def forward(self, images):
        colours = torch.tensor([*COLOURS.values()]).view(1, -1, 3, 1, 1)
        return [torch.exp(-20 * (images[:, None] - colours).square().sum(2))]


class _SummedEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).sum(1)


def build_colour_backbone():
    """Embed each colour name as its unit vector, and other words as small random vectors."""
    from serving.model.labels.text_encoder import NEUTRAL_WORDS

    words = [*COLOURS, "?", *NEUTRAL_WORDS, "<s>", "</s>"]
    tokenizer, count = build_tokenizer(words), len(COLOURS)
    tokenizer.enable_truncation(CONTEXT_LENGTH)
    tokenizer.enable_padding(pad_id=len(words) - 1, pad_token="</s>", length=CONTEXT_LENGTH)
    table = 0.02 * torch.randn(len(words), count, generator=torch.Generator().manual_seed(0))
    table[:count], table[count], table[-2:] = torch.eye(count), 0, 0.01
    text_encoder = TextTower(_SummedEmbedding.from_pretrained(table), tokenizer)
    return Backbone(_ColourSimilarity(), (0, 0, 0), (1, 1, 1), text_encoder)
