"""A workbench project: its directory of photographs, its options and the paths of its outputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from catalog.registration.atlas import ATLAS_IMAGE_FILE
from catalog.runtime.atomic import write_bytes, write_text
from catalog.runtime.errors import UserError
from catalog.sources.dataset import LabelSettings
from catalog.sources.directory import OUTPUT_MARKER
from serving.model.manifest import ATLAS_DIRECTORY, MANIFEST_FILE

WORK_DIRECTORY = "eyespot-study"
MASKS_DIRECTORY, RUN_DIRECTORY, REPORT_DIRECTORY = "masks", "run", "report"
STIMULI_DIRECTORY, UPLOADS_DIRECTORY = "stimuli", "given"
TRAITS_FILE, LANDMARKS_FILE, MARKS_FILE = "traits.csv", "landmarks.csv", "marks.json"
SUFFIXES_BY_KIND = {
    "table": (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet", ".jsonl", ".json"),
    "tree": (".tre", ".tree", ".nwk", ".newick", ".nex", ".nexus", ".txt"),
}
MAX_LISTED_FILES = 50
OptionText = Annotated[str, Field(max_length=500, pattern=r"^[^\x00]*$")]
OptionTexts = Annotated[tuple[OptionText, ...], Field(max_length=200)]


class ProjectOptions(BaseModel, frozen=True, extra="forbid"):
    """The command options chosen on the page. Paths are relative to the project directory."""

    images: OptionText = ""
    table: OptionText = ""
    label_columns: OptionTexts = ()
    group_column: OptionText = ""
    id_column: OptionText = ""
    batch_column: OptionText = ""
    use_masks: bool = True
    preset: Literal["quick", "standard"] = "quick"
    has_chart: bool = False
    has_objects: bool = False
    scale: OptionText = ""
    colours: int = Field(6, ge=2, le=16)
    test: OptionText = ""
    covariates: OptionTexts = ()
    in_full: bool = False
    tree: OptionText = ""
    tip_column: OptionText = ""
    photograph: OptionText = ""
    trait: OptionText = ""
    values: OptionText = "0.5x,1.5x"
    level: Literal["z1", "z2", "z3", "z4"] = "z4"
    region: OptionText = ""
    dpi: OptionText = ""


@dataclass
class Project:
    directory: Path
    overrides: tuple[str, ...] = ()
    """KEY=VALUE settings, passed to the fit with --set."""
    options: ProjectOptions = ProjectOptions()  # noqa: RUF009, as it is frozen

    def load_options(self) -> None:
        """Read the stored options or, if there are none, select the directory's only table."""
        path = self.work_directory / "choices.json"
        if path.exists():
            try:
                self.options = ProjectOptions.model_validate_json(path.read_bytes())
            except ValidationError:
                raise UserError(f"{path} is invalid. Delete it to reset the options.") from None
            return
        tables = [name for name in self.list_input_files("table") if not name.endswith(".txt")]
        if len(tables) == 1:
            self.options = ProjectOptions(table=tables[0])

    def update_options(self, changes: dict[str, object]) -> None:
        """Validate and store `changes`. Raise UserError if a path or the scale is not allowed."""
        options = ProjectOptions.model_validate(self.options.model_dump() | changes)
        allowed_paths = {
            "images": self.list_subdirectories(),
            **{kind: self.list_input_files(kind) for kind in SUFFIXES_BY_KIND},
        }
        for name in allowed_paths.keys() & changes.keys():
            if (path := getattr(options, name)) and path not in allowed_paths[name]:
                raise UserError(f"{path} is not a selectable path in the project directory.")
        if options.images != self.options.images and (
            self.mask_paths or self.resolve_work_path(MARKS_FILE).exists()
        ):
            raise UserError("Remove your masks and marks before changing the image directory.")
        if ".tps" in options.scale.lower():
            raise UserError("In the workbench, scale must be a number, a column or ruler:1mm.")
        write_text(self.resolve_work_path("choices.json"), options.model_dump_json(indent=2))
        self.options = options

    @property
    def work_directory(self) -> Path:
        """The output directory. Its marker file excludes its images from the photographs."""
        return self.directory / WORK_DIRECTORY

    @property
    def image_directory(self) -> Path:
        return self.directory / self.options.images

    @property
    def mask_paths(self) -> list[Path]:
        return sorted((self.work_directory / MASKS_DIRECTORY).rglob("*.png"))

    @property
    def model_directory(self) -> Path | None:
        directory = self.work_directory / RUN_DIRECTORY / "model"
        return directory if (directory / MANIFEST_FILE).exists() else None

    @property
    def atlas_image_path(self) -> Path | None:
        path = self.model_directory and self.model_directory / ATLAS_DIRECTORY / ATLAS_IMAGE_FILE
        return path if path and path.exists() else None

    @property
    def label_settings(self) -> LabelSettings:
        options = self.options
        if not options.table:
            return LabelSettings()
        return LabelSettings(
            table=str(self.directory / options.table),
            columns=options.label_columns,
            group_column=options.group_column,
            id_column=options.id_column,
            batch_column=options.batch_column,
        )

    def resolve_work_path(self, relative_path: str) -> Path:
        """Return a path in `work_directory`. Raise UserError if a link or `..` escapes it."""
        path = self.work_directory / relative_path
        if "\0" in relative_path or not path.resolve().is_relative_to(self.work_directory):
            raise UserError(f"{relative_path} is outside {WORK_DIRECTORY}.")
        if not (self.work_directory / OUTPUT_MARKER).exists():
            # The user may delete the work directory while the page is open.
            write_text(self.work_directory / OUTPUT_MARKER, "")
        return path

    def list_subdirectories(self) -> list[str]:
        """Return the names of the subdirectories that are neither hidden nor Eyespot's output."""
        directories = (path for path in sorted(self.directory.iterdir()) if path.is_dir())
        return [
            path.name
            for path in directories
            if _is_listable_name(path.name) and not (path / OUTPUT_MARKER).exists()
        ]

    def list_input_files(self, kind: str) -> list[str]:
        """Return uploaded and top-level files of `kind`, "table" or "tree", as relative paths."""
        paths = [
            *sorted((self.work_directory / UPLOADS_DIRECTORY).glob("*")),
            *sorted(self.directory.iterdir()),
        ]
        return [
            path.relative_to(self.directory).as_posix()
            for path in paths
            if path.suffix.lower() in SUFFIXES_BY_KIND[kind]
            and _is_listable_name(path.name)
            and path.is_file()
        ][:MAX_LISTED_FILES]

    def save_upload(self, kind: str, name: str, data: bytes) -> None:
        """Store an uploaded table or tree and select it. Raise UserError if `name` is invalid."""
        if Path(name).suffix.lower() not in SUFFIXES_BY_KIND[kind]:
            raise UserError(
                f"{name} is not a {kind}. Use one of {', '.join(SUFFIXES_BY_KIND[kind])}."
            )
        if not _is_listable_name(name) or set(name) & set("/\\:") or len(name.encode()) > 200:
            raise UserError(f"{name!r} is not a valid file name. Rename the file.")
        write_bytes(self.resolve_work_path(f"{UPLOADS_DIRECTORY}/{name}"), data)
        self.update_options({kind: f"{WORK_DIRECTORY}/{UPLOADS_DIRECTORY}/{name}"})


def _is_listable_name(name: str) -> bool:
    """Return whether `name` is printable, and neither a hidden file nor an Office lock file."""
    return name.isprintable() and not name.startswith((".", "~$"))
