"""Encode text as concepts with a model's lazily loaded CLIP or SigLIP text tower."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from catalog.runtime.errors import UserError
from catalog.runtime.parallel import Lazy
from index.concepts import Concept, TextCalibration
from serving.model.inference.batching import Network
from serving.model.manifest import TEXT_CALIBRATION_FILE, TOKENIZER_FILE

PROMPT_TEMPLATE = "a photo of a {}."
"""Text towers are trained on captions, so a text is embedded both alone and in this template."""
NEUTRAL_WORDS = (
    *("tree", "house", "river", "window", "shoe", "hand", "mountain", "flower"),
    *("road", "door", "bread", "hat", "insect", "fish", "lamp", "bridge"),
    *("coin", "wheel", "basket", "rope", "cloud", "stone", "map", "drum"),
    *("candle", "ladder", "mirror", "leaf", "tent", "pencil", "fence", "shell"),
)
"""Their mean embedding is the baseline that is subtracted from every text embedding."""
MAX_TEXT_LENGTH, EMBEDDING_CACHE_SIZE = 1000, 1024


class TextTower:
    """A tokenizer and the network that embeds its tokens."""

    def __init__(self, tokenizer_path: Path, graph: Network) -> None:
        self._graph, self._tokenizer = graph, Lazy(_load_tokenizer, tokenizer_path)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return (n, w) unit-length embeddings of `texts`."""
        for text in texts:
            self.validate_text(text)
        token_ids = [encoding.ids for encoding in self._tokenizer.value.encode_batch(texts)]
        return self._graph(np.array(token_ids, np.int64))[0]

    def embed_with_prompt(self, text: str) -> np.ndarray:
        """Return the (w,) mean embedding of `text` and, if short enough, its templated prompt."""
        self.validate_text(text)
        prompt = PROMPT_TEMPLATE.format(text)
        return self([text, prompt] if self._fits_context(prompt) else [text]).mean(0)

    def fit_calibration(self, image_embeddings: np.ndarray) -> TextCalibration:
        """Calibrate text scores on (n, w) `image_embeddings` sampled from a collection."""
        neutral_embeddings = np.stack([*map(self.embed_with_prompt, NEUTRAL_WORDS)])
        return TextCalibration.fit(image_embeddings, neutral_embeddings)

    def validate_text(self, text: str) -> None:
        """Raise UserError if `text` would be truncated or has no tokens."""
        tokenizer = self._tokenizer.value
        if not self._fits_context(text):
            max_tokens = (tokenizer.truncation or {}).get("max_length", MAX_TEXT_LENGTH)
            raise UserError(
                f"{text[:30] + '…'!r} is too long: this text encoder accepts {max_tokens} tokens "
                "(words or parts of words). Shorten it."
            )
        if tokenizer.encode(text).ids == tokenizer.encode("").ids:
            raise UserError(f"The text {text!r} contains no words. Pass at least one.")

    def _fits_context(self, text: str) -> bool:
        return len(text) <= MAX_TEXT_LENGTH and not self._tokenizer.value.encode(text).overflowing


class TextEncoder:
    """Converts text to a `Concept`, a linear classifier on backbone features."""

    def __init__(self, directory: Path, graph: Network) -> None:
        self._calibration = TextCalibration(**load_file(directory / TEXT_CALIBRATION_FILE))
        self.tower = TextTower(directory / TOKENIZER_FILE, graph)
        self._embed_cached = lru_cache(EMBEDDING_CACHE_SIZE)(self.tower.embed_with_prompt)

    @property
    def embedding_size(self) -> int:
        return len(self._calibration.centre)

    def __call__(self, text: str) -> Concept:
        return self._calibration.build_concept(self._embed_cached(text))


def _load_tokenizer(path: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(path))
    # Otherwise a text that contains the literal end-of-text token would be cut off there.
    tokenizer.encode_special_tokens = True
    return tokenizer
