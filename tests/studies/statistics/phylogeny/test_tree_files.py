"""Rooting, multiple trees, Nexus termination and fuzzing of `read_tree`."""

from contextlib import suppress

import pytest

from catalog.runtime.errors import UserError
from mutation import generate_mutations
from studies.statistics.phylogeny.trees import read_tree

BIFURCATING, TRIFURCATING = "((a:1,b:2):1,c:4)", "(a:1,b:1,(c:1,d:1):6)"
NEXUS = """#NEXUS
BEGIN TAXA; TITLE species; DIMENSIONS NTAX=3; TAXLABELS a b c; END;
BEGIN CHARACTERS; DIMENSIONS NCHAR=1; MATRIX a 0 b 1 c 0; END;
BEGIN TREES; LINK TAXA = species; TRANSLATE 1 a, 2 'b', 3 c;
TREE first = [&R] ((1:1,2:2)[&support=1]:1,3:4);
END;
"""


def read_tree_text(directory, text, warnings=None):
    (directory / "tree.tre").write_text(text)
    return read_tree(directory / "tree.tre", [] if warnings is None else warnings)


@pytest.mark.parametrize(
    "text",
    [
        f"[&U] {TRIFURCATING};",
        f"[&u] {BIFURCATING};",
        f"{TRIFURCATING};",
        f"{TRIFURCATING}:0.0;",
        f"({TRIFURCATING}:0);",
        NEXUS.replace("&R", "&U"),
    ],
)
def test_unrooted_tree_is_rejected(tmp_path, text):
    with pytest.raises(UserError, match="is unrooted"):
        read_tree_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "warning_count"),
    [
        (f"{BIFURCATING};", 0),
        (f"[&R] {TRIFURCATING};", 0),
        (f"{TRIFURCATING}:0.5;", 0),
        ("(a:2,b:2,(c:1,d:1.001):1);", 1),
        ("[&U] ((a:1,b:1):1,c:2);", 1),
    ],
)
def test_tree_with_identifiable_root_is_accepted(tmp_path, text, warning_count):
    warnings = []
    assert read_tree_text(tmp_path, text, warnings).tip_covariance[0, -1] == 0
    assert len(warnings) == warning_count


@pytest.mark.parametrize(
    "text",
    [
        f"{BIFURCATING};\n((a:1,c:2):1,b:4);",
        f"{BIFURCATING};\n((a:1,b:2):1,c:5);",
        NEXUS + "BEGIN TREES; TREE second = ((a:1,c:2):1,b:4); END;",
    ],
)
def test_distinct_trees_are_rejected(tmp_path, text):
    with pytest.raises(UserError, match="contains 2 trees"):
        read_tree_text(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        NEXUS,
        NEXUS + f"BEGIN TREES; TREE copy = {BIFURCATING}; END;",
        NEXUS.replace("LINK TAXA = species", "LINK FOO = x"),
        NEXUS.replace("LINK TAXA = species", "link characters = x taxa = species"),
        NEXUS.removesuffix("END;\n"),
    ],
)
def test_nexus_variants_give_same_covariance(tmp_path, text):
    assert read_tree_text(tmp_path, text).tip_covariance.tolist() == [
        [2, 1, 0],
        [1, 3, 0],
        [0, 0, 4],
    ]


def test_nexus_truncated_before_end_of_tree_is_rejected(tmp_path):
    for length in range(NEXUS.index("3:4)") + 4):
        with pytest.raises(UserError):
            read_tree_text(tmp_path, NEXUS[:length])
    with pytest.raises(UserError, match="ends inside a block"):
        read_tree_text(tmp_path, NEXUS[: NEXUS.index(" END;")])


FUZZ_CORPUS = [NEXUS.encode(), b"[&R] (('a a':1,b:2e0)90:1,(c:1,d:1,e:1)[note]:4):0;"]


@pytest.mark.parametrize("data", FUZZ_CORPUS, ids=["nexus", "newick"])
def test_mutated_tree_is_read_or_raises_user_error(tmp_path, data):
    for mutated in generate_mutations(data, 200):
        (tmp_path / "tree.tre").write_bytes(mutated)
        with suppress(UserError):
            assert len(read_tree(tmp_path / "tree.tre", []).names) >= 3
