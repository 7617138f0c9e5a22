"""ONNX graphs and evolution on the device, compared with the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.harness import procedural
from catalog.runtime.errors import UserError
from trainers.images import Canvas

CANVAS = Canvas(32, 48, is_opaque=False)
EXPENSIVE_OPERATORS = {
    "Conv",
    "Gemm",
    "MatMul",
    "AveragePool",
    "DepthToSpace",
    "Resize",
    "ReduceMax",
    "Clip",
}
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def graph_module(require_module):
    require_module("serving.model.inference.graph")
    from serving.model.inference import graph

    return graph


@pytest.fixture
def write_doubling_graph(graph_module, tmp_path):
    """Return a function that writes a graph of x + x with the given producer name."""
    import onnx

    def write_graph(producer=""):
        text = '<ir_version: 9, opset_import: ["": 20]> g (float[n, 3] x) => (float[n, 3] y)'
        model = onnx.parser.parse_model(text + " { y = Add(x, x) }")
        model.producer_name = producer
        onnx.save(model, tmp_path / "doubling.onnx")
        return tmp_path / "doubling.onnx"

    return write_graph


def test_batching_and_io_binding_return_all_rows(graph_module, write_doubling_graph, device):
    graph, rows = (
        graph_module.OnnxGraph(write_doubling_graph(), 4, device=device),
        RNG.random((9, 6), "f4")[:, ::2],
    )
    assert graph.device == device
    np.testing.assert_array_equal(graph(rows)[0], 2 * rows)
    np.testing.assert_array_equal(graph.run_with_io_binding({"x": rows.copy()})[0], 2 * rows)


def test_int8_graph_uses_cpu_for_auto_and_rejects_cuda(
    graph_module, write_doubling_graph, monkeypatch
):
    from onnxruntime.quantization.quant_utils import __producer__

    monkeypatch.setattr(graph_module, "diagnose_onnx_gpu", lambda: "")
    assert graph_module.OnnxGraph(write_doubling_graph(__producer__), device="auto").device == "cpu"
    with pytest.raises(UserError, match=r"backbone\.precision=fp32"):
        graph_module.OnnxGraph(write_doubling_graph(__producer__), device="cuda")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_startup_failure_raises(graph_module, write_doubling_graph, monkeypatch):
    monkeypatch.setattr(graph_module, "diagnose_onnx_gpu", lambda: "")
    monkeypatch.setattr(graph_module, "CUDA_OPTIONS", {"device_id": "99"})
    with pytest.raises(UserError, match="could not start on the GPU"):
        graph_module.OnnxGraph(write_doubling_graph(), device="auto")


def test_check_gpu_kernels_runs_graph(graph_module, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(
            graph_module, "_create_gpu_session", graph_module.onnxruntime.InferenceSession
        )
    graph_module.check_gpu_kernels()

    def raise_error(*_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(graph_module.onnxruntime.InferenceSession, "run", raise_error)
    with pytest.raises(UserError, match="no kernel image"):
        graph_module.check_gpu_kernels()


def get_cpu_operators(graph_module, path):
    """Return the operator types that ONNX Runtime assigns to the CPU for lack of a CUDA kernel."""
    options = graph_module.onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    subgraphs = graph_module._create_gpu_session(path, options).get_provider_graph_assignment_info()
    return {
        node.op_type
        for subgraph in subgraphs
        if subgraph.ep_name == graph_module.CPU_PROVIDER
        for node in subgraph.get_nodes()
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"blocks": "slim"},
        {"blocks": "paper"},
        {"linear_heads": True},
        {"linear_heads": True, "components": 40},
    ],
)
def test_exported_graphs_match_torch(graph_module, device, overrides, tmp_path, slow_test):
    from safetensors.numpy import load_file

    from trainers.checkpoints import save_network
    from trainers.gan.export import export_generator
    from trainers.gan.networks import create_generator
    from trainers.gan.settings import GanSettings
    from trainers.ladder.networks import LadderAutoencoder
    from trainers.ladder.postprocess.export import export_ladder, export_ladder_features
    from trainers.ladder.settings import LadderSettings
    from trainers.onnx_export import get_probe_path

    torch.manual_seed(0)
    ladder = LadderAutoencoder(LadderSettings(**overrides), CANVAS).eval().requires_grad_(False)
    examples = procedural.generate_moth_images(CANVAS).load_images(slice(None), torch.device("cpu"))
    ladder.initialise_from_data(examples, lambda: iter([examples]))
    pixels = procedural.generate_moth_images(CANVAS).pixels[:5, ..., :3]
    gan = GanSettings(categories=3)
    paths = [tmp_path / f"{name}.onnx" for name in ("encoder", "decoder", "backbone", "generator")]
    export_ladder(ladder, pixels / np.float32(255), *paths[:2])
    export_ladder_features(ladder, pixels, paths[2])
    save_network(tmp_path / "gan", "average", create_generator(gan, CANVAS))
    export_generator(tmp_path / "gan", gan, CANVAS, paths[3])
    for path in paths:
        graph, probe = (
            graph_module.OnnxGraph(path, 2, device=device),
            load_file(get_probe_path(path)),
        )
        for name, actual in zip(
            graph.output_names, graph(*map(probe.get, graph.input_names)), strict=True
        ):
            np.testing.assert_allclose(actual, probe[name], atol=2e-4, rtol=1e-4, err_msg=path.name)
        if device == "cuda":
            assert not EXPENSIVE_OPERATORS & get_cpu_operators(graph_module, path), path.name


def test_atlas_features_match_cpu(graph_module, device, tmp_path, slow_test):
    pytest.importorskip("transformers")
    from serving.model.segmenter import load_patch_feature_extractor
    from trainers.backbones.export import export_patch_features

    images = procedural.generate_moth_images(Canvas(56, 84, False)).pixels[:3, ..., :3]
    export_patch_features(
        procedural.build_random_dino(4), images[0], path := tmp_path / "patches.onnx"
    )
    actual, expected = (
        load_patch_feature_extractor(path, name)(images[2]) for name in (device, "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert actual.std() > 0.01 and (
        device == "cpu" or not EXPENSIVE_OPERATORS & get_cpu_operators(graph_module, path)
    )


def test_multithreaded_fitness_matches_single_thread(graph_module):
    pytest.importorskip("pyvips")
    from studies.evolution.fitness_cache import create_exact_scorer
    from studies.evolution.landscapes import parse_landscapes

    def compute_fitness(device):
        model = SimpleNamespace(
            device=device,
            palette=None,
            collection=SimpleNamespace(arrays={"codes": genomes}),
            require_ladder=lambda: (256, 256),
            decode=lambda codes, alpha: codes.reshape(-1, 5, 2, 4),
        )
        landscapes = parse_landscapes(["colour:black", lambda _, codes: codes[:, 0, 0]], model)
        return create_exact_scorer(model, landscapes)(genomes)

    genomes = RNG.random((101, 40), "f4") ** 3
    np.testing.assert_array_equal(compute_fitness("cuda"), compute_fitness("cpu"))
    np.testing.assert_array_equal(compute_fitness("cuda")[:, 1], genomes[:, 0])
