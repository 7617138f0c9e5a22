"""Read and prune phylogenetic trees."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from catalog.labels.text import normalise_text, read_text_file
from catalog.runtime.errors import UserError, format_list, get_first_line

if TYPE_CHECKING:
    import dendropy

MAX_TREE_BYTES, MAX_TIPS = 2**24, 2000
MAX_BRANCH_LENGTH = 1e30
ULTRAMETRIC_TOLERANCE = 0.01
"""The maximum range of root-to-tip distances in an ultrametric tree, relative to its height."""


@dataclass(frozen=True)
class PhylogeneticTree:
    """A rooted tree with nodes in preorder: the root is first, and parents precede children."""

    parents: np.ndarray
    branch_lengths: np.ndarray
    names: list[str]
    """The name of each node. Internal nodes have ""."""

    @cached_property
    def tip_nodes(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.parents)), self.parents)

    @cached_property
    def descendant_matrix(self) -> np.ndarray:
        """(nodes, nodes): element [i, j] is True if j is i or a descendant of i."""
        ancestors = np.eye(len(self.parents), dtype=bool)
        for node, parent in enumerate(self.parents[1:], 1):
            ancestors[node] |= ancestors[parent]
        return np.ascontiguousarray(ancestors.T)

    @cached_property
    def shared_branch_lengths(self) -> np.ndarray:
        """(nodes, tips): the branch length from the root to each pair's last common ancestor."""
        lengths = np.zeros((len(self.parents), len(self.tip_nodes)))
        for node, parent in enumerate(self.parents[1:], 1):
            is_descendant = self.descendant_matrix[node, self.tip_nodes]
            lengths[node] = lengths[parent] + self.branch_lengths[node] * is_descendant
        return lengths

    @property
    def tip_covariance(self) -> np.ndarray:
        """(tips, tips): the covariance of the tips under Brownian motion."""
        return self.shared_branch_lengths[self.tip_nodes]

    @property
    def is_ultrametric(self) -> bool:
        """Whether all tips are equidistant from the root, within ULTRAMETRIC_TOLERANCE."""
        depths = self.branch_lengths.copy()
        for node, parent in enumerate(self.parents[1:], 1):
            depths[node] += depths[parent]
        tip_depths = depths[self.tip_nodes].tolist()
        return min(tip_depths) >= (1 - ULTRAMETRIC_TOLERANCE) * max(tip_depths)

    def prune_to_tips(self, tip_names: Collection[str]) -> "PhylogeneticTree":
        """Return the subtree that spans `tip_names`, with single-child nodes collapsed."""
        is_selected = np.array([name in tip_names for name in self.names], int)
        child_counts = np.zeros_like(is_selected)
        for node in range(len(is_selected) - 1, 0, -1):
            child_counts[self.parents[node]] += bool(is_selected[node] or child_counts[node])
        keep_mask = (is_selected > 0) | (child_counts > 1)
        parents, lengths = self.parents.copy(), self.branch_lengths.copy()
        for node, parent in enumerate(self.parents[1:], 1):
            if not keep_mask[parent]:
                parents[node], lengths[node] = parents[parent], lengths[node] + lengths[parent]
        new_indices = np.append(np.cumsum(keep_mask) - 1, -1)
        names = [name for name, keep in zip(self.names, keep_mask, strict=True) if keep]
        parents = parents[keep_mask]
        return PhylogeneticTree(new_indices[parents], lengths[keep_mask] * (parents >= 0), names)


def normalise_tip_name(name: str) -> str:
    """Casefold `name` and collapse spaces and underscores, which Newick treats as equivalent."""
    return re.sub(r"[\s_]+", "_", normalise_text(name).casefold()).strip("_")


def read_tree(path: Path, warnings: list[str]) -> PhylogeneticTree:
    """Read the rooted tree in the Newick or Nexus file at `path`, appending to `warnings`.

    Raise UserError if the file is missing, too large or malformed, if it has several distinct
    trees or an unrooted one, if a branch length is missing or negative, or if tip names repeat.
    """
    parsed_trees = _parse_trees(path)
    if not parsed_trees:
        raise UserError(f"Cannot read {path.name} as Newick or Nexus: it contains no tree.")
    tree = _convert_tree(parsed_trees[0], path)
    # MrBayes writes its consensus tree twice, with and without support values.
    if not all(_are_trees_equal(tree, _convert_tree(other, path)) for other in parsed_trees[1:]):
        raise UserError(
            f"{path.name} contains {len(parsed_trees):,} trees that differ, but --tree takes one. "
            "Save a single tree, such as the maximum clade credibility tree, in its own file."
        )
    if reason := _find_unrooted_reason(parsed_trees[0]):
        if not tree.is_ultrametric:
            raise UserError(
                f"The tree in {path.name} is unrooted ({reason}), and the tests depend on the "
                "root. Root it on an outgroup, or mark it [&R] if its basal node is the root."
            )
        warnings.append(
            f"The tree in {path.name} is written as unrooted ({reason}), but is ultrametric, so "
            "its basal node is used as the root."
        )
    return tree


def _parse_trees(path: Path) -> list["dendropy.Tree"]:
    """Return all trees in the file at `path`. Raise UserError if it cannot be parsed."""
    import dendropy

    from studies.statistics.phylogeny.nexus import parse_nexus_trees

    if not path.is_file():
        raise UserError(f"There is no tree at {path}. Check the path.")
    if path.stat().st_size > MAX_TREE_BYTES:
        raise UserError(
            f"{path.name} exceeds the limit of {MAX_TREE_BYTES >> 20} MiB. Save only one tree in "
            "it."
        )
    text = read_text_file(path).strip()
    options = {"preserve_underscores": True, "terminating_semicolon_required": False}
    try:
        if text.upper().startswith("#NEXUS"):
            return parse_nexus_trees(text, **options)
        return list(
            dendropy.TreeList.get(
                data=text, schema="newick", suppress_leaf_node_taxa=True, **options
            )
        )
    except RecursionError:
        raise UserError(f"{path.name} is nested too deeply to read. Prune it.") from None
    except Exception as error:  # DendroPy's parsers raise many exception types.
        raise UserError(
            f"Cannot read {path.name} as Newick or Nexus: {get_first_line(error)}"
        ) from None


def _find_unrooted_reason(tree: "dendropy.Tree") -> str:
    """Return the evidence that `tree` is unrooted, or "" if it is rooted."""
    if tree.is_rooted is not None:
        return "" if tree.is_rooted else "it is marked [&U]"
    # By Newick convention, an unrooted tree has a basal polytomy and no root branch.
    basal_node = next(node for node in tree.preorder_node_iter() if node.num_child_nodes() != 1)
    child_count = basal_node.num_child_nodes()
    if child_count > 2 and not basal_node.edge.length:
        return f"its basal node has {child_count:,} branches"
    return ""


def _are_trees_equal(first: PhylogeneticTree, second: PhylogeneticTree) -> bool:
    return (
        first.names == second.names
        and np.array_equal(first.parents, second.parents)
        and np.array_equal(first.branch_lengths, second.branch_lengths)
    )


def _convert_tree(tree: "dendropy.Tree", path: Path) -> PhylogeneticTree:
    """Convert `tree`, from `path`. Raise UserError for invalid branch lengths or tip names."""
    nodes = list(tree.preorder_node_iter())
    indices = {id(node): index for index, node in enumerate(nodes)}
    lengths = np.array([0, *(node.edge.length for node in nodes[1:])], float)
    if len(nodes) < 3 or not ((lengths >= 0) & (lengths <= MAX_BRANCH_LENGTH)).all():
        raise UserError(
            f"{path.name} must be a tree with every branch length in [0, {MAX_BRANCH_LENGTH:g}]."
        )
    names = [
        (node.taxon.label if node.taxon else node.label or "") * node.is_leaf() for node in nodes
    ]
    counts = Counter(map(normalise_tip_name, filter(None, names)))
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise UserError(
            f"{path.name} has several tips called {format_list(duplicates)}. Rename them."
        )
    parents = np.array([indices.get(id(node.parent_node), -1) for node in nodes])
    return PhylogeneticTree(parents, lengths, names)
