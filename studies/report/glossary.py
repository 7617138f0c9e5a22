"""Define the report's technical terms, and find the block in which each first appears."""

import re
from collections.abc import Iterable

from studies.report.blocks import (
    FigureBlock,
    ListBlock,
    ReportBlock,
    TableBlock,
    TabsBlock,
    TextBlock,
)

GLOSSARY = {
    "Codes": (
        r"\bcodes?\b",
        "the 40 latent variables that describe a specimen's pattern, named z1_0 to z4_9.",
    ),
    "Level": (
        r"\blevels?\b|\bz[1-4]\b",
        "a set of ten codes. z1 represents the finest spatial scale and z4 the coarsest, but one "
        "marking can affect all four.",
    ),
    "Dead code": (r"\bdead\b", "a code that barely changes the image, so represents no marking."),
    "Ladder autoencoder": (
        r"\bladder\b(?!\.\w)|\b(en|de|autoen)coder\b",
        "the network that converts an image to codes (its encoder) and back (its decoder).",
    ),
    "Atlas": (
        r"\batlas\b",
        "the mean specimen, onto which each is warped so that positions match.",
    ),
    "Shape components": (
        r"\bshape components?\b|\bby shape\b",
        "how the atlas must be deformed to fit a specimen: its outline, proportions and pose.",
    ),
    "Segmentation": (r"\bsegment(ed|ations?)?\b", "the removal of a specimen's background."),
    "Mask": (r"\bmasks?\b", "an image that is white on the specimen and black elsewhere."),
    "Trait": (r"\btraits?\b", "a measurement of a specimen, such as an area or a colour."),
    "Confound": (
        r"\bconfound",
        "another variable, such as the illumination, that differs between the compared groups.",
    ),
    "Adjusted for": (
        r"\badjust(ed|ing|s)? for\b|covariate",
        "removed by regression before a test. The variable that is removed is a covariate.",
    ),
    "p": (
        r"\bp\b|\bp_corrected\b",
        "the probability that chance alone would give so large a difference. A corrected p holds "
        "for a whole family of tests. “≤” marks the smallest p that the permutations can give.",
    ),
    "Permutation": (r"\bpermut", "a random reordering of a column, to show what chance gives."),
    "95% confidence interval": (r"\bintervals?\b", "the range of values consistent with the data."),
    "Pillai's trace": (
        r"\bPillai",
        "a measure of how strongly several variables relate to a column.",
    ),
    "Holm's method": (r"\bHolm\b", "a correction of p for the number of tests that were made."),
    "Validation": (r"\bvalidation\b", "evaluation of the model on images held out from training."),
    "PSNR": (
        r"\bPSNR\b|\bdB\b",
        "peak signal-to-noise ratio, the accuracy of a reconstruction in decibels (dB). An "
        "increase of 3 dB halves the squared error.",
    ),
    "Principal components (PCA)": (
        r"\bprincipal components?\b|\bPCA\b",
        "the few directions in which data vary most, and the simplest alternative to codes.",
    ),
    "Standard score": (r"\bstandard scores?\b", "the number of standard deviations from the mean."),
    "ΔE00": (r"ΔE00", "a measure of colour difference, in which about 2 is just noticeable."),
    "CIELAB": (r"\bCIELAB\b", "a colour space in which distances follow human perception."),
    "Traversal": (r"\btraversals?\b", "a specimen reconstructed with only one code varied."),
    "Seed": (r"\bseeds?\b", "the number that determines every random choice."),
    "GAN": (
        r"\b(Info)?GAN\b",
        "a generative adversarial network, in which a generator learns to produce new images that "
        "a discriminator cannot tell from real ones. An InfoGAN also sorts them into categories.",
    ),
    "Pretraining": (r"\bpretrain", "training on the GAN's images before the real ones."),
    "Loss": (r"\bloss(es)?\b", "an error that training minimises, step by step."),
    "MMD": (
        r"\bMMD\b",
        "maximum mean discrepancy, the distance from the codes' distribution to a normal prior.",
    ),
    "Guide": (r"\bguide\b", "a network whose image similarities the codes are trained to match."),
    "Backbone": (r"\bbackbone\b", "the network that extracts features for learning labels."),
    "Critic": (r"\bcritics?\b", "a simple function of those features, used to score labels."),
    "Average precision": (
        r"\baverage precision\b",
        "how well a label's images are ranked above all others, where 1 is a perfect ranking.",
    ),
    "F1": (r"\bF1\b", "a score, up to 1, for finding a label's images and excluding all others."),
    "t-SNE": (r"\bt-SNE\b", "a method that maps high-dimensional data to two dimensions."),
    "Integrated gradients": (
        r"\bgradients?\b",
        "a network's sensitivity to each input, summed along a path to apportion a change.",
    ),
    "DCI": (
        r"\bDCI\b|\bdisentangle",
        "disentanglement (one factor per code), completeness (one code per factor) and "
        "informativeness (how well the codes predict the factors).",
    ),
    "R²": (r"R²", "the proportion of a measurement's variance that is predicted."),
    "Brownian motion": (r"\bBrownian\b", "evolution by random steps that accumulate on a branch."),
    "Phylogenetic signal": (r"\bsignal\b", "the tendency of related species to look alike."),
    "PGLS": (r"\bPGLS\b", "a regression across species that accounts for their shared ancestry."),
    "DHRL": (r"\bDHRL\b", "the published method that the codes follow (Etheredge et al. 2020)."),
    "WDVec": (r"\bWDVec\b", "the method by which a template of each label is learned."),
}
"""Maps each term to (the regular expression that detects it, its definition)."""


def find_first_uses(
    blocks: Iterable[ReportBlock], defined_terms: set[str]
) -> dict[int, list[tuple[str, str]]]:
    """Map each block's `id` to the (term, definition) pairs that first appear in that block.

    Terms in `defined_terms` are skipped, and new ones are added to it. Quoted text is ignored.
    """
    new_terms: dict[int, list[tuple[str, str]]] = {}
    for block in blocks:
        if isinstance(block, TabsBlock):
            # A reader may open any tab, but is only certain to have seen the first.
            earlier_terms = set(defined_terms)
            for index, (_, panel) in enumerate(block.panels):
                new_terms |= find_first_uses(panel, set(earlier_terms) if index else defined_terms)
            continue
        text = re.sub("“[^”]*”", "", _extract_text(block))
        new_terms[id(block)] = [
            (term, definition)
            for term, (pattern, definition) in GLOSSARY.items()
            if term not in defined_terms and re.search(pattern, text, re.IGNORECASE)
        ]
        defined_terms.update(term for term, _ in new_terms[id(block)])
    return new_terms


def _extract_text(block: ReportBlock) -> str:
    if isinstance(block, ListBlock):
        return " ".join(entry.text for entry in block.entries)
    if isinstance(block, FigureBlock | TableBlock):
        return " ".join([block.title, block.caption, *block.data.header])
    return block.text if isinstance(block, TextBlock) else ""
