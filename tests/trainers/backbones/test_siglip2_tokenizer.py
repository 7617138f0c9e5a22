"""SigLIP 2's text is tokenized as transformers' `Siglip2Tokenizer` does."""

import json
import string

import transformers

import tiny_clip
from trainers.backbones.registry import find_backbone


def test_siglip2_text_is_lowercased_and_keeps_punctuation(tmp_path):
    tiny_clip.save_tiny_clip("siglip", tmp_path)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "/", *string.ascii_letters]
    options = {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": []}
    # The published checkpoints store Gemma's case-sensitive tokenizer.
    transformers.GemmaTokenizer(**options).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    tower = find_backbone(str(tmp_path), "backbone.name").load_network().text_tower
    expected = transformers.Siglip2Tokenizer(**options)("RED/Blue M")["input_ids"]
    assert expected == [*map(tokens.index, "red/blue▁m")]
    assert tower.tokenise_texts(["RED/Blue M"])[0, : len(expected)].tolist() == expected
