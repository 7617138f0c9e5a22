"""Check the installed libraries, devices and cached weights, without downloading anything."""

import platform
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from catalog.runtime.devices import count_visible_gpus, find_package_conflicts
from catalog.runtime.errors import UserError, get_first_line
from catalog.runtime.resources import get_cpu_count, get_memory_limit
from catalog.version import VERSION
from eyespot.extras import TRAIN_REQUIREMENTS, USE_REQUIREMENTS, format_install_hint
from index.faiss_process import get_faiss_backend

REPORTED_PACKAGES = ("torch", "ray", "mlflow", "numpy", "pyvips", "timm", "transformers")
APPLE_GPU = "Apple's GPU"
REINSTALL_HINT = "Reinstall Eyespot in a new virtual environment."
# Per task: the library, the module that loads it, and that module's function that returns the
# reason why the GPU is unusable, or "".
BACKENDS = {
    "training": ("torch", "trainers.worker", "get_gpu_unavailable_reason"),
    "inference": ("onnxruntime", "serving.model.inference.graph", "diagnose_onnx_gpu"),
    "search": ("faiss", "index.gpu", "diagnose_faiss_gpu"),
}


class DiagnosticResult(NamedTuple):
    """The outcome of one check. `fix` tells the user how to resolve a note or a problem."""

    subject: str
    state: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def run_diagnostics() -> Iterator[DiagnosticResult]:
    """Yield the result of each check, in display order."""
    use_hint = format_install_hint(USE_REQUIREMENTS)
    train_hint = format_install_hint(TRAIN_REQUIREMENTS)
    yield DiagnosticResult("eyespot", "ok", VERSION)
    yield DiagnosticResult("python", "ok", f"{platform.python_version()} on {platform.platform()}")
    yield from _check_requirements()
    memory_gib = get_memory_limit() / 2**30
    yield DiagnosticResult("processor", "ok", f"{get_cpu_count()} cores, {memory_gib:.0f} GiB")
    yield DiagnosticResult("GPUs", "ok", str(count_visible_gpus() or "none visible"))
    conflicts = find_package_conflicts()
    for conflict in conflicts:
        yield DiagnosticResult("builds", "problem", "CPU and GPU builds conflict", conflict)
    if not conflicts:
        yield DiagnosticResult("builds", "ok", "no CPU and GPU builds conflict")
    yield _check_backend("inference", use_hint)
    if train_hint and not find_spec("torch"):
        yield _check_backend("search", use_hint)
        yield DiagnosticResult("training", "note", "not installed; inference only", train_hint)
        return
    # Load torch first, so that the search check runs FAISS in a separate process.
    yield (training := _check_backend("training", train_hint))
    yield _check_backend("search", use_hint)
    if training.state != "problem":
        from trainers.worker import Worker

        yield DiagnosticResult("precision", "ok", Worker.for_current_process().device_description)
    try:
        yield from _check_cached_weights()
    except (ImportError, OSError) as error:
        yield DiagnosticResult(
            "libraries", "problem", f"import failed: {get_first_line(error)}", REINSTALL_HINT
        )


def _check_requirements() -> Iterator[DiagnosticResult]:
    """Yield a result for each requirement that is unsatisfied or in REPORTED_PACKAGES."""
    has_torch = find_spec("torch") is not None
    for requirement in map(Requirement, metadata.requires("eyespot") or ()):
        if requirement.marker and not (
            has_torch and requirement.marker.evaluate({"extra": "train"})
        ):
            continue
        fix = f"Run: pip install '{requirement}'"
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            yield DiagnosticResult(requirement.name, "problem", "missing", fix)
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            yield DiagnosticResult(
                requirement.name, "problem", f"{version}, not {requirement.specifier}", fix
            )
        elif requirement.name in REPORTED_PACKAGES:
            yield DiagnosticResult(requirement.name, "ok", version)


def _check_backend(task: str, install_hint: str) -> DiagnosticResult:
    """Import the library for `task`, a key of BACKENDS, and report its version and device."""
    library, module_name, gpu_check_name = BACKENDS[task]
    try:
        # Import the wrapper module first, because it disables the library's telemetry.
        module = import_module(module_name)
        if not find_spec(library):
            raise ModuleNotFoundError(f"No module named {library!r}", name=library)
        version = (
            get_faiss_backend().FaissBuild().get_version()
            if task == "search"
            else sys.modules[library].__version__
        )
        build = f"{library} {version}"
    except (ImportError, OSError, AttributeError) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == library
        fix = (is_missing and install_hint) or REINSTALL_HINT
        return DiagnosticResult(task, "problem", f"cannot import {library}: {error}", fix)
    if not count_visible_gpus():
        on_apple = task == "training" and module.has_apple_gpu()
        return DiagnosticResult(task, "ok", f"{build} on {APPLE_GPU if on_apple else 'the CPU'}")
    if reason := getattr(module, gpu_check_name)():
        return DiagnosticResult(
            task, "note", f"{build} on the CPU", f"The GPU is unused: {reason}."
        )
    try:
        if task == "inference":
            module.check_gpu_kernels()
    except UserError as error:
        return DiagnosticResult(task, "problem", f"{build} does not run on the GPU", str(error))
    return DiagnosticResult(task, "ok", f"{build} on the GPU")


def _check_cached_weights() -> Iterator[DiagnosticResult]:
    """Report whether the pretrained weights for each preset and for `--masks` are cached."""
    from cluster.presets.loader import load_run_config
    from trainers.backbones.registry import is_cached

    quick, standard = (load_run_config(preset, None, {}) for preset in ("quick", "standard"))
    flags_by_backbone: dict[str, list[str]] = {}
    backbones_by_flag: dict[str, set[str | None]] = {
        "--preset quick": {quick.backbone.name, quick.guide_network_name},
        "--preset standard": {standard.backbone.name, standard.guide_network_name},
        "training a GAN": {standard.gan_feature_network_name},
        "--masks DIR": {quick.segment.backbone},
    }
    for flag, names in backbones_by_flag.items():
        for name in filter(None, names):
            flags_by_backbone.setdefault(name, []).append(flag)
    for name, flags in sorted(flags_by_backbone.items()):
        if is_cached(name):
            yield DiagnosticResult("weights", "ok", f"{name} is cached")
        else:
            fix = (
                f"{' or '.join(flags)} downloads it. For a machine with no network, run "
                f"`hf download {name}` on another machine and copy the directory HF_HOME "
                "(~/.cache/huggingface)."
            )
            yield DiagnosticResult("weights", "note", f"{name} is not cached", fix)
