"""`eyespot report`: write a report."""

from pathlib import Path
from typing import Annotated

from typer import Option

from catalog.runtime.paths import expand_user
from eyespot import options
from eyespot.api import load
from eyespot.terminal import ProgressBars, print_escaped, print_table, print_to_stderr


def _make_list_option(flag: str, metavar: str, description: str) -> object:
    return Option(flag, metavar=metavar, help=f"{description} Repeatable.")


def generate_report(
    run: options.RunArgument,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The output directory. Default: RUN/report, or report for a registered model.",
        ),
    ] = None,
    labels: options.LabelFileOption = None,
    label_columns: options.LabelColumnsOption = None,
    id_column: options.IdColumnOption = None,
    group_column: Annotated[
        str | None, Option(metavar="NAME", help="Images with equal values are not independent.")
    ] = None,
    tests: Annotated[
        list[str] | None,
        _make_list_option("--test", "COLUMN", "A column to test the codes against."),
    ] = None,
    covariates: Annotated[
        list[str] | None,
        _make_list_option("--covariate", "COLUMN", "A column to adjust the tests for."),
    ] = None,
    colours: Annotated[
        list[str] | None,
        _make_list_option("--colour-by", "COLUMN", "A column or label to colour the maps by."),
    ] = None,
    factors: Annotated[
        list[str] | None,
        _make_list_option("--factor", "COLUMN", "A known factor, for standard DCI."),
    ] = None,
    specimens: Annotated[
        list[str] | None,
        _make_list_option("--specimen", "FILE", "An image to use in the examples."),
    ] = None,
    sample: Annotated[int, Option(metavar="N", help="Maximum images in a map.")] = 1200,
    steps: Annotated[int, Option(metavar="N", help="Steps of integrated gradients.")] = 64,
    seed: Annotated[
        int,
        Option(metavar="N", min=0, max=2**32 - 1, help="Random seed of samples and permutations."),
    ] = 0,
    brief: Annotated[
        bool, Option("--brief", help="Write only the quick sections and any --test.")
    ] = False,
    device: options.DeviceOption = "auto",
    replicates: Annotated[
        list[Path] | None,
        _make_list_option(
            "--replicate", "RUN", "A fit with another seed, to compare the codes with."
        ),
    ] = None,
    batch_column: options.BatchColumnOption = None,
    traits: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of traits, instead of the last measurements."),
    ] = None,
    tree: Annotated[
        Path | None, Option(metavar="FILE", help="A Newick or Nexus tree of the species.")
    ] = None,
    tip_column: Annotated[
        str | None, Option(metavar="NAME", help="The column that names the tree's tips.")
    ] = None,
) -> None:
    """Write all analyses as one HTML page, with its figures and tables as separate files."""
    from catalog.sources.dataset import LabelSettings
    from eyespot.jobs.report import build_replicate, write_model_report
    from serving.model.manifest import is_registry_uri
    from studies.report.blocks import format_p_value
    from studies.report.comparison.formatting import tabulate_levels
    from studies.report.context import ReportOptions
    from studies.report.page import PAGE_FILE
    from studies.report.verdict import read_confound_warning

    label_settings = LabelSettings(
        table=str(expand_user(labels)) if labels else "",
        columns=tuple(label_columns or ()),
        group_column=group_column or "",
        id_column=id_column or "",
        batch_column=batch_column or "",
    )
    report_options = ReportOptions(
        label_settings=label_settings,
        tests=tests or (),
        covariates=covariates or (),
        colour_by=colours or (),
        factors=factors or (),
        specimens=specimens or (),
        sample_size=sample,
        gradient_steps=steps,
        seed=seed,
        brief=brief,
        replicates=[
            build_replicate(load(path, device="cpu"), path.name) for path in replicates or ()
        ],
        traits_path=traits and expand_user(traits),
        tree_path=tree and expand_user(tree),
        tip_column=tip_column or "",
    )
    model = load(run, device=device)
    directory = expand_user(out or (Path() if is_registry_uri(run) else run) / "report")
    with ProgressBars() as progress:
        results = write_model_report(model, report_options, directory, progress)
    for result in results:
        print_escaped(result.method_text + result.grouping_hint)
        for association in filter(None, (result.association, result.adjusted_association)):
            if association is result.adjusted_association:
                print("Adjusted for imaging conditions:")
            levels = tabulate_levels(association)
            print_table(
                levels.header, ([*row[:4], *map(format_p_value, row[4:])] for row in levels.rows)
            )
        print_escaped(f"{result.result_text}\n{result.confound_warning}".strip() + "\n")
    if warning := read_confound_warning(directory):
        print_to_stderr(f"Warning: {warning}")
    print_escaped(f"The report is {directory / PAGE_FILE}")
