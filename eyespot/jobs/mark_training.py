"""Train a mark detection network on a user's annotations."""

from pathlib import Path

from catalog.runtime.progress import Progress
from catalog.runtime.resources import get_thread_count
from studies.traits.training_set import MarkTrainingSet


def train_mark_network(
    training_set: MarkTrainingSet, output_path: Path, progress: Progress
) -> None:
    """Train the network, export it to `output_path` as ONNX, and check the export's parity."""
    # Imported here so that measuring with a stored network never loads torch.
    from cluster.pipeline.parity import check_onnx_parity
    from trainers.marks import train
    from trainers.worker import set_torch_threads

    set_torch_threads(get_thread_count())
    network = train.train_mark_network(training_set.examples, train.TRAINING_STEPS, progress)
    train.export_mark_network(network, training_set.examples[0], output_path)
    check_onnx_parity(output_path)
