"""Parse Nexus trees with DendroPy, without the infinite loops of its reader."""

from io import StringIO
from typing import Any, TextIO

from dendropy import TaxonNamespace, Tree, TreeList
from dendropy.dataio.nexusprocessing import NexusTokenizer
from dendropy.dataio.nexusreader import NexusReader

_MAX_READS_PAST_EOF = 100
"""DendroPy reads past the end of a valid file a few times, once in each enclosing loop."""


class _BoundedTokenizer(NexusTokenizer):
    """Raises EOFError when the parser keeps requesting tokens after the end of the file."""

    _reads_past_eof = 0

    def __next__(self) -> str:
        self._reads_past_eof += self.is_eof()
        if self._reads_past_eof > _MAX_READS_PAST_EOF:
            raise EOFError("the file ends inside a block, before its END statement.")
        return super().__next__()


class _TerminatingReader(NexusReader):
    def create_tokenizer(self, stream: TextIO, **kwargs: Any) -> NexusTokenizer:
        self._nexus_tokenizer = self._tokenizer = _BoundedTokenizer(stream, **kwargs)
        return self._tokenizer

    def _parse_link_statement(self) -> dict[str, str]:
        """Return block titles by block type. The base method hangs on an unknown type."""
        tokens = list(iter(self._tokenizer.require_next_token, ";"))
        return {
            block_type.lower(): title
            for block_type, separator, title in zip(tokens, tokens[1:], tokens[2:], strict=False)
            if separator == "="
        }


def parse_nexus_trees(text: str, **reader_options: Any) -> list[Tree]:
    """Return the DendroPy trees of all TREES blocks in `text`."""
    tree_lists = _TerminatingReader(**reader_options).read_tree_lists(
        StringIO(text), TaxonNamespace, TreeList
    )
    return [tree for tree_list in tree_lists for tree in tree_list]
