"""Tests of phylogenetic methods. answers.csv is the output of benchmarks/harness/phylogeny.R."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from catalog.labels.items import Items
from catalog.labels.label_matrix import LabelMatrix
from catalog.runtime.errors import UserError
from studies.statistics.phylogeny.brownian import (
    compute_phylogenetic_signal,
    estimate_ancestral_states,
    fit_pgls,
)
from studies.statistics.phylogeny.convergence import compute_convergence
from studies.statistics.phylogeny.species import SpeciesMapping
from studies.statistics.phylogeny.trees import read_tree
from studies.statistics.variables import Variable, VariableSet

DATA_DIRECTORY = Path(__file__).parent
MEANS = pd.read_csv(DATA_DIRECTORY / "means.csv", index_col="tip")
TREE = read_tree(DATA_DIRECTORY / "tree.tre", []).prune_to_tips(set(MEANS.index))
VALUES = MEANS.loc[[TREE.names[node] for node in TREE.tip_nodes]].to_numpy()
ONES = np.ones((len(VALUES), 1))


def test_signal_pgls_and_root_state_match_r():
    expected, values = pd.read_csv(DATA_DIRECTORY / "answers.csv"), VALUES[:, 1:]
    fit = fit_pgls(values, VALUES[:, :1], ONES, TREE.tip_covariance, 4999, 0)
    np.testing.assert_allclose(
        compute_phylogenetic_signal(values, TREE.tip_covariance, 1, 0).statistics[1:], expected.K
    )
    np.testing.assert_allclose(
        [fit.slopes, fit.f_test.statistics[1:]], [expected.slope, expected.F], 1e-6
    )
    np.testing.assert_allclose(estimate_ancestral_states(values, TREE)[0], expected.root, 1e-6)
    np.testing.assert_allclose(fit.f_test.p_values[1:], expected.p, atol=0.05)


def test_pgls_controls_false_positives_and_detects_shifted_mean():
    rng, cholesky, rejections = (
        np.random.default_rng(0),
        np.linalg.cholesky(TREE.tip_covariance),
        [],
    )
    for seed in range(200):
        x, y = np.split(cholesky @ rng.standard_normal((len(cholesky), 4)), [1], 1)
        fits = [(y, x, ONES), (y, ONES, ONES[:, :0]), (y + 4, ONES, ONES[:, :0])]
        rejections.append(
            [
                fit_pgls(*arguments, TREE.tip_covariance, 39, seed).f_test.p_values[0] <= 0.05
                for arguments in fits
            ]
        )
    slope_rate, mean_rate, shifted_rate = np.mean(rejections, 0)
    assert max(slope_rate, mean_rate) < 0.09 and shifted_rate > 0.9


def test_convergence_matches_exhaustive_ancestor_search():
    convergence, states = (
        compute_convergence(VALUES, TREE, [], 0),
        estimate_ancestral_states(VALUES, TREE),
    )
    for i, j in combinations(range(len(VALUES)), 2):
        lineages = [
            set(np.flatnonzero(TREE.descendant_matrix[:, TREE.tip_nodes[tip]])) for tip in (i, j)
        ]
        first, second = (
            [*(lineage - lineages[0].intersection(lineages[1])), max(lineages[0] & lineages[1])]
            for lineage in lineages
        )
        max_distance = np.linalg.norm(states[first][:, None] - states[second], axis=-1).max()
        tip_distance = np.linalg.norm(VALUES[i] - VALUES[j])
        assert convergence.c1_fractions[i, j] == pytest.approx(
            1 - tip_distance / max_distance, abs=1e-6
        )


def test_tip_matching_normalises_names_and_lists_unmatched(tmp_path):
    (path := tmp_path / "tree.nex").write_text(
        "#NEXUS\nbegin trees;\ntree t = "
        "(('A a':1,A_b:1):1,((B_a:1,B_b:1):1,(C_a:1,C_b:1):1):1);\nend;"
    )
    names = ["a a", " A_b", "B  a", "B_b ", "C_a", "C_a", "C_a", "D_a"]
    items = Items(
        names,
        LabelMatrix.create_empty(8),
        pa.table({"name": names}),
        np.r_[:6, 5, 6],
        np.full(8, "train"),
    )
    species = SpeciesMapping.match_tips(read_tree(path, []), VariableSet([items]), "", items.groups)
    assert (species.tips_without_images, species.species_without_tips) == (["C_b"], ["D_a"])
    assert species.compute_species_means(np.arange(8.0)[:, None])[:, 0].tolist() == [
        0,
        1,
        2,
        3,
        4.75,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a,b),c);", "length"),
        ("(a:1,(b:1", "Cannot read"),
        ("(a:1,A:1);", "several tips"),
        ("(" * 10**4, "nested"),
    ],
    ids=range(4),
)
def test_invalid_tree_is_rejected(tmp_path, text, message):
    (tmp_path / "tree.tre").write_text(text)
    with pytest.raises(UserError, match=message):
        read_tree(tmp_path / "tree.tre", [])


def test_covariate_correlated_with_sex_preserves_dimorphism():
    rng, tips = np.random.default_rng(0), np.repeat(np.arange(20), 40)
    sex, species = np.arange(800) % 2, SpeciesMapping(TREE, "", tips, np.arange(800), [], [])
    span = 2 * sex + rng.normal(0, 0.5, 800)
    values = (sex + 0.5 * span + tips + rng.normal(0, 0.2, 800))[:, None]
    adjusted = species.regress_out_covariates(
        values, [Variable("span", span)], [Variable("sex", sex * 1.0, ("F", "M"))]
    )
    assert (adjusted[sex == 1].mean() - adjusted[sex == 0].mean()) == pytest.approx(1, abs=0.1)
