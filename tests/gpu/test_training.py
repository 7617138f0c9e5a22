"""Training on the device: losses and gradients match the CPU's, and steps never synchronise."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import procedural
from trainers.backbones.registry import BackboneSource
from trainers.images import Canvas
from trainers.log import TrainingLog
from trainers.loop import run_training_loop
from trainers.settings import LoopSettings
from trainers.worker import Worker

CANVAS, VGG_STAGES = Canvas(32, 48, is_opaque=False), ((8,), (8,), (16,))
CPU_WORKER = Worker(torch.device("cpu"), uses_bf16=False)
SMALL_SETTINGS = {"widths": (16, 16, 16, 16), "batch": 16}
BAND_HEAD_SETTINGS = {"components": 0, "detail_weight": 2e3, "scale_weight": 0}


def build_critic_method(worker, directory):
    """Return WDVec's SGD method with a trainable backbone."""
    pytest.importorskip("onnx")
    sparse = pytest.importorskip("scipy.sparse")
    from catalog.labels.label_matrix import LabelColumn, LabelMatrix
    from trainers.wdvec.masks import CriticMasks
    from trainers.wdvec.settings import TemplateSettings
    from trainers.wdvec.sgd import CriticJob, CriticMethod

    images = procedural.generate_moth_images(CANVAS)
    images.pixels[..., :3].tofile(source := directory / f"pixels-{id(worker)}")
    column = LabelColumn(name="kind", labels=("a", "b"), exclusive=True)
    present = sparse.csr_array(np.eye(2, dtype=bool)[images.rows % 2])
    labels = LabelMatrix((column,), present, np.ones((len(images), 1), bool))
    settings = TemplateSettings(solver="sgd", train_backbone=True, components=8, batch=16)
    job = CriticJob(
        log=TrainingLog(directory),
        steps=1,
        seed=0,
        loop=LoopSettings(),
        canvas=CANVAS,
        settings=settings,
        critic_masks=CriticMasks(labels, np.eye(3, 2, dtype=bool), False),
        training_rows=images.rows,
        validation_rows=images.rows,
        input_path=source,
        feature_source=BackboneSource(
            "vgg", "backbone.name", "", 0, partial(procedural.build_random_vgg, VGG_STAGES)
        ),
    )
    torch.manual_seed(0)
    method = CriticMethod(job, worker)
    # With zero weights, the backbone's gradient would be zero in the first step.
    weights = method.networks["critics"].weights.data
    weights.copy_(torch.randn(weights.shape))
    return method


METHOD_FACTORIES = {
    "ladder": lambda worker, _: procedural.build_ladder_method(
        worker, CANVAS, SMALL_SETTINGS | {"code_noise": 0.1}
    ),
    "paper": lambda worker, _: procedural.build_ladder_method(
        worker,
        CANVAS,
        procedural.PAPER_PRESET["ladder"] | SMALL_SETTINGS | {"perceptual_weight": 1.0},
        VGG_STAGES,
    ),
    "atlas": lambda worker, _: procedural.build_ladder_method(
        worker, CANVAS, procedural.ATLAS_LADDER_SETTINGS | SMALL_SETTINGS | {"components": 48}
    ),
    "band_heads": lambda worker, _: procedural.build_ladder_method(
        worker, CANVAS, procedural.ATLAS_LADDER_SETTINGS | SMALL_SETTINGS | BAND_HEAD_SETTINGS
    ),
    "dcgan": lambda worker, _: procedural.build_gan_method(
        worker, CANVAS, {"architecture": "dcgan", "batch": 16, "categories": 3}
    ),
    "gan": lambda worker, _: procedural.build_gan_method(
        worker, CANVAS, {"batch": 16, "categories": 3}
    ),
    "critics": build_critic_method,
}


@pytest.fixture(params=METHOD_FACTORIES)
def method_name(request):
    return request.param


@pytest.fixture
def create_method(method_name, tmp_path):
    return lambda worker: METHOD_FACTORIES[method_name](worker, tmp_path)


def run_first_step(method):
    """Return the losses and gradient at learning rate 0, so both GAN halves see equal weights."""
    for optimiser in method.optimisers.values():
        for group in optimiser.param_groups:
            group["lr"] = 0.0
    losses = method.train_step(torch.Generator().manual_seed(1))
    gradients = [weight.grad for weight in method.networks.parameters() if weight.grad is not None]
    return torch.stack([*losses.values()]), torch.cat([tensor.flatten() for tensor in gradients])


def assert_steps_close(actual, expected, method_name):
    """Compare losses and gradients. The paper's 32 untrained layers amplify rounding errors.

    Two CPU kernels differ by 4% on that network, so it has a larger tolerance.
    """
    (losses, gradient), (expected_losses, expected_gradient) = actual, expected
    torch.testing.assert_close(losses.cpu(), expected_losses, rtol=1e-3, atol=1e-4)
    error = (gradient.cpu() - expected_gradient).norm() / expected_gradient.norm()
    assert error < (0.15 if method_name == "paper" else 0.02)


@pytest.mark.parametrize("cache_bytes", [0, 2**30], ids=["uncached", "cached"])
def test_fp32_step_matches_cpu(method_name, create_method, device, cache_bytes):
    worker = replace(Worker.for_current_process("fp32", device), cache_bytes=cache_bytes)
    assert_steps_close(
        run_first_step(create_method(worker)),
        run_first_step(create_method(CPU_WORKER)),
        method_name,
    )


def test_bf16_step_is_close_to_cpu(create_method, device, slow_test):
    losses, gradient = run_first_step(create_method(Worker.for_current_process("bf16", device)))
    expected_losses, expected_gradient = run_first_step(create_method(CPU_WORKER))
    torch.testing.assert_close(losses.cpu(), expected_losses, rtol=0.05, atol=0.005)
    # For the paper's network, the bf16 gradient has 80% relative error even on a CPU.
    assert torch.cosine_similarity(gradient.cpu(), expected_gradient, 0) > 0.5


def test_compiled_step_matches_cpu(method_name, create_method, device, slow_test):
    torch.compiler.reset()
    method = create_method(replace(Worker.for_current_process("fp32", device), should_compile=True))
    assert_steps_close(
        run_first_step(method), run_first_step(create_method(CPU_WORKER)), method_name
    )
    with torch.compiler.set_stance("fail_on_recompile"):
        method.run_validation()
        method.train_step(torch.Generator().manual_seed(2))


class SyncDetector(TorchDispatchMode):
    """Treat `meta` as a GPU. It has no data, so any operation that would synchronise raises."""

    def __init__(self, strict):
        super().__init__()
        self.strict, self.transfer_count, self.dtypes = strict, 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.__name__.split(".")[0]
        tensors = [
            tensor for tensor in tree_leaves([args, kwargs]) if isinstance(tensor, torch.Tensor)
        ]
        self.dtypes |= {tensor.dtype for tensor in tensors if tensor.is_meta}
        if not self.strict:
            # A method's constructor may read from the device.
            if name == "_local_scalar_dense" and args[0].is_meta:
                return True
            if name == "copy_" and args[1].is_meta:
                return args[0]
        elif name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            assert kwargs.get("non_blocking") and not args[0].is_meta, (
                "Blocking copy between devices."
            )
            self.transfer_count += 1
        else:
            assert (
                len({tensor.device for tensor in tensors if tensor.is_meta or tensor.ndim}) < 2
            ), name
        return operation(*args, **kwargs)


@pytest.mark.parametrize("cache_bytes", [0, 2**30], ids=["uncached", "cached"])
def test_meta_device_step_has_no_sync_or_mixed_devices(create_method, cache_bytes, monkeypatch):
    autocast = partial(torch.autocast, "cpu")
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **kwargs: autocast(*args, **kwargs))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    with SyncDetector(strict=False):
        method = create_method(
            Worker(torch.device("meta"), uses_bf16=False, cache_bytes=cache_bytes)
        )
    with SyncDetector(strict=True) as detector:
        losses = method.train_step(torch.Generator().manual_seed(0))
    assert detector.transfer_count and all(tensor.is_meta for tensor in losses.values())
    assert torch.float64 not in detector.dtypes, "Apple's GPU does not support float64."


def test_single_worker_defaults_to_apple_gpu(monkeypatch):
    monkeypatch.setattr("trainers.worker.has_apple_gpu", lambda: True)
    monkeypatch.setattr("trainers.worker.get_gpu_count", lambda _: 0)
    assert Worker.for_current_process().device_description == "Apple's GPU, fp32"
    assert Worker.for_current_process(device="cpu").device.type == "cpu"


def test_cuda_step_does_not_synchronise(create_method, device):
    if device == "cpu":
        pytest.skip("Sync debug mode requires CUDA.")
    method = create_method(Worker.for_current_process("auto", device))
    generator = torch.Generator().manual_seed(0)
    method.train_step(generator)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = method.train_step(generator)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda and tensor.isfinite() for tensor in losses.values())


def test_cuda_graph_matches_eager_training(create_method, device, tmp_path):
    if device == "cpu":
        pytest.skip("CUDA graphs require CUDA.")
    worker, curves = Worker.for_current_process("fp32", device), []
    for uses_graphs in (False, True):
        log = TrainingLog(tmp_path / str(uses_graphs))
        settings = LoopSettings(cuda_graphs=uses_graphs, checkpoint_every=3)
        run_training_loop(create_method(worker), worker, log, 6, 0, settings)
        curves.append(read_continuous_metrics(log))
    np.testing.assert_allclose(*curves, rtol=0.05, atol=0.01)


def read_continuous_metrics(log):
    """Omit precision and coverage, which rounding errors can change abruptly."""
    return [
        [entry[key] for key in entry if key not in ("precision", "coverage")]
        for entry in log.read_entries()
    ]


def test_training_resumes_across_devices(create_method, device, tmp_path, slow_test):
    def train_in_sequence(name, workers):
        (directory := tmp_path / name).mkdir()
        for number, worker in enumerate(workers, 1):
            run_training_loop(
                create_method(worker), worker, TrainingLog(directory), 2 * number, 0, LoopSettings()
            )
        return read_continuous_metrics(TrainingLog(directory))

    actual = train_in_sequence(
        "moved", [CPU_WORKER, Worker.for_current_process("fp32", device), CPU_WORKER]
    )
    np.testing.assert_allclose(
        actual, train_in_sequence("stayed", [CPU_WORKER] * 3), rtol=0.05, atol=0.01
    )


@pytest.mark.parametrize("method_name", ["ladder", "atlas", "paper"])
def test_ladder_psnr_matches_cpu(method_name, create_method, device, tmp_path, slow_test):
    scores = []
    for worker in (
        CPU_WORKER,
        Worker.for_current_process("auto", device, should_compile=method_name == "ladder"),
    ):
        (directory := tmp_path / str(len(scores))).mkdir()
        run_training_loop(
            create_method(worker), worker, TrainingLog(directory), 200, 0, LoopSettings()
        )
        scores.append(TrainingLog(directory).read_entries()[-1]["validation_psnr"])
    assert scores[1] > scores[0] - 1


def run_distributed_step(worker):
    method = METHOD_FACTORIES["ladder"](worker, None)
    # In training mode, batch-norm statistics would differ between workers.
    method.ladder.eval()
    losses, gradient = run_first_step(method)
    return worker.all_reduce_mean(losses.detach())[1:3], gradient


def test_two_worker_gradient_matches_single_worker(device, tmp_path, slow_test):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each worker.")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, device, str(rank), tmp_path], env=environment)
        for rank in (0, 1)
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert_steps_close(torch.load(tmp_path / "step.pt"), run_distributed_step(CPU_WORKER), "ladder")


if __name__ == "__main__":
    device_type, rank, output_directory = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device_type == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, f"file://{output_directory}/store", world_size=2, rank=rank
    )
    worker = replace(Worker.for_current_process("fp32", device_type), should_compile=True)
    step = run_distributed_step(worker)
    if rank == 0:
        torch.save(step, f"{output_directory}/step.pt")
    worker.wait_for_workers()
    torch.distributed.destroy_process_group()
