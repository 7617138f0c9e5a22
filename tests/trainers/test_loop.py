"""Tests of the training loop without Ray: resuming, non-finite losses and multiple workers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from catalog.runtime.errors import UserError
from catalog.synthetic.moths import render_specimen, sample_factors
from cluster.pipeline.parity import check_onnx_parity
from cluster.presets.loader import load_run_config
from trainers.checkpoints import save_network
from trainers.gan.method import GanMethod
from trainers.gan.metrics import FeatureExtractor
from trainers.gan.settings import GanSettings
from trainers.images import Canvas, ImageDataset
from trainers.ladder.method import LadderMethod
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.postprocess.export import export_ladder, load_ladder
from trainers.ladder.settings import LadderSettings
from trainers.log import TrainingLog
from trainers.loop import run_training_loop
from trainers.settings import LoopSettings
from trainers.worker import Worker, preserve_torch_state

CANVAS = Canvas(12, 20, is_opaque=False)
DATASET = ImageDataset(
    np.stack([render_specimen(f, 12, 20) for f in sample_factors(24, 0)]), np.arange(24)
)
LADDER_SETTINGS = LadderSettings(
    widths=(12, 12, 12, 12),
    batch=8,
    learning_rate=0.01,
    augment_below=30,
    salt_and_pepper=0.1,
    code_noise=0.1,
    recombined=0.5,
)
LOOP_SETTINGS = LoopSettings(checkpoint_every=4)


def create_method(kind, worker):
    torch.manual_seed(0)
    if kind == "gan":
        return GanMethod(
            GanSettings(architecture="dcgan", width=4, batch=8, categories=3),
            CANVAS,
            DATASET,
            DATASET,
            worker,
            FeatureExtractor(),
        )
    guide_features = np.random.default_rng(0).random((24, 6), np.float32)
    return LadderMethod(
        LADDER_SETTINGS, CANVAS, DATASET, DATASET, worker, guide_features=guide_features
    )


def run_training(kind, directory, before_step=None, steps=10, precision="fp32"):
    """Return the checkpoint and step call count. Call `before_step(method, call_count)` first."""
    worker = Worker.for_current_process(precision, "cpu")
    method, calls = create_method(kind, worker), []
    train_step = method.train_step

    def run_instrumented_step(generator):
        calls.append(None)
        if before_step:
            before_step(method, len(calls))
        return train_step(generator)

    method.train_step = run_instrumented_step
    run_training_loop(method, worker, TrainingLog(directory), steps, 0, LOOP_SETTINGS)
    return load_file(TrainingLog(directory).checkpoint_path), len(calls)


@pytest.mark.parametrize("kind", ["gan", "ladder"])
def test_resume_matches_uninterrupted_run(kind, tmp_path):
    def interrupt_training(method, call_count):
        if call_count == 7:
            raise KeyboardInterrupt

    expected, _ = run_training(kind, tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_training(kind, tmp_path / "resumed", interrupt_training)
    resumed, call_count = run_training(kind, tmp_path / "resumed")
    assert call_count == 6
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert (
        TrainingLog(tmp_path / "resumed").read_entries()
        == TrainingLog(tmp_path / "uninterrupted").read_entries()
    )


def inject_nan(method):
    next(method.networks.parameters()).data.fill_(float("nan"))


def test_non_finite_loss_rolls_back_to_checkpoint(tmp_path):
    weights, call_count = run_training(
        "ladder", tmp_path, lambda method, call_count: call_count == 6 and inject_nan(method)
    )
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert call_count == 14
    assert [
        (entry["step"], entry["retries"]) for entry in TrainingLog(tmp_path).read_entries()
    ] == [(4, 0), (8, 1), (10, 1)]


def test_persistent_non_finite_loss_error_names_setting(tmp_path):
    with pytest.raises(UserError, match=r"gan\.learning_rate"):
        run_training("gan", tmp_path, lambda method, call_count: inject_nan(method))


def collapse_generator(method):
    method.networks["generator"].spread.weight.data.zero_()
    method.optimisers["generator"].param_groups[0]["lr"] = 0


def test_collapsed_gan_rolls_back_and_raises_if_persistent(tmp_path, monkeypatch):
    monkeypatch.setattr("trainers.gan.method.COLLAPSE_CHECK_START_STEP", 0)
    _, call_count = run_training(
        "gan",
        tmp_path / "once",
        lambda method, call_count: 4 < call_count <= 8 and collapse_generator(method),
    )
    entries = TrainingLog(tmp_path / "once").read_entries()
    assert (call_count, [entry["retries"] for entry in entries]) == (14, [0, 1, 1])
    assert all(entry["variety"] > 0.1 and 0 <= entry["coverage"] <= 1 for entry in entries)
    with pytest.raises(UserError, match=r"collapsed.*gan\.enabled=false"):
        run_training(
            "gan", tmp_path / "always", lambda method, call_count: collapse_generator(method)
        )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ladder_training_reduces_validation_error(precision, tmp_path):
    run_training("ladder", tmp_path, steps=60, precision=precision)
    error = 10 ** (-TrainingLog(tmp_path).read_entries()[-1]["validation_psnr"] / 10)
    assert error < 0.8 * DATASET.load_images(slice(None), "cpu")[:, :3].var(0).mean()


def test_gan_trains_in_bf16(tmp_path):
    weights, _ = run_training("gan", tmp_path, steps=2, precision="bf16")
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("size", [(8, 8), (36, 64), (132, 20), (100, 156), (256, 256)])
def test_ladder_accepts_any_frame_size(size):
    codes, images = LadderAutoencoder(LADDER_SETTINGS, Canvas(*size, True))(
        torch.rand(2, 3, *size), torch.zeros(2, 4, 10)
    )
    assert (codes.shape, images.shape) == ((2, 4, 10), (2, 4, *size))


@pytest.mark.long
def test_paper_ladder_trains_and_exports(local_backbone, tmp_path):
    overrides = {"widths": "4,8,8,8", "batch": 8, "perceptual_network": str(local_backbone)}
    settings = load_run_config(
        "paper", None, {"ladder": overrides | {"learning_rate": 0.01}}
    ).ladder
    worker, log = Worker.for_current_process("fp32", "cpu"), TrainingLog(tmp_path)
    torch.manual_seed(0)
    run_training_loop(
        LadderMethod(settings, CANVAS, DATASET, DATASET, worker), worker, log, 24, 0, LOOP_SETTINGS
    )
    first, *_, last = log.read_entries()
    assert last["pixel"] < first["pixel"]
    assert last["perceptual"] > 0
    graph_paths = tmp_path / "encoder.onnx", tmp_path / "decoder.onnx"
    examples = np.random.default_rng(0).random((3, 12, 20, 3), np.float32)
    export_ladder(load_ladder(log.checkpoint_path, settings, CANVAS), examples, *graph_paths)
    assert max(map(check_onnx_parity, graph_paths)) < 1e-4


def compute_gradients_and_weights(worker):
    method = create_method("ladder", worker)
    method.ladder.eval()
    inputs = method.sample_inputs(torch.Generator().manual_seed(1))
    method.compute_losses(inputs)["loss"].backward()
    method.optimisers["muon"].step()
    return [(tensor.grad, 10 * tensor.detach()) for tensor in method.ladder.parameters()]


def test_two_workers_match_single_worker_gradient_and_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    processes = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in (0, 1)
    ]
    assert [rank.wait(120) for rank in processes] == [0, 0]
    expected = compute_gradients_and_weights(Worker(torch.device("cpu"), uses_bf16=False))
    for rank in (0, 1):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-3
        )


def test_identical_weights_serialise_to_identical_bytes(tmp_path):
    ladder, paths = (
        LadderAutoencoder(LADDER_SETTINGS, CANVAS),
        [tmp_path / str(index) for index in range(12)],
    )
    for path in paths:
        save_network(path, "ladder", ladder)
    assert len({path.read_bytes() for path in paths}) == 1


def test_training_does_not_import_heavy_dependencies():
    heavy_modules = "{'ray', 'mlflow', 'pyvips', 'scipy', 'pyarrow', 'onnx', 'sklearn', 'timm'}"
    modules = "trainers.ladder.job, trainers.gan.jobs, catalog.synthetic.moths"
    program = f"import sys, {modules}; print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


if __name__ == "__main__":
    worker_rank, directory = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", world_size=2, rank=worker_rank
    )
    result = compute_gradients_and_weights(Worker(torch.device("cpu"), False, worker_rank, 2))
    torch.save(result, f"{directory}/{worker_rank}.pt")
    torch.distributed.destroy_process_group()


def test_preserve_torch_state_restores_rng_and_cudnn_flag():
    expected_state = torch.get_rng_state()
    with preserve_torch_state():
        torch.manual_seed(1)
        torch.backends.cudnn.benchmark = True
    assert torch.equal(torch.get_rng_state(), expected_state) and not torch.backends.cudnn.benchmark
