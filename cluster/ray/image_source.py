"""Open an image source, scanning its shards on the cluster rather than on the driver."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from catalog.runtime.progress import Progress
from catalog.runtime.resources import map_threaded
from catalog.runtime.urls import PathOrUrl, is_url, normalise_location
from catalog.sources.factory import open_source
from catalog.sources.source import ImageSource
from cluster.ray.connection import connect_to_ray, is_remote_cluster


@contextmanager
def open_cluster_source(
    images: PathOrUrl, address: str | None, progress: Progress
) -> Iterator[ImageSource]:
    """Yield the source for `images`. Connect to the cluster only if there are shards to scan.

    The connection then stays open until the block exits.
    """
    with ExitStack() as stack:

        def map_on_cluster[Job, Result](
            func: Callable[[Job], Result], jobs: Iterable[Job]
        ) -> Iterator[Result]:
            from cluster.ray.data import map_on_ray_data
            from cluster.ray.nodes import check_nodes

            stack.enter_context(connect_to_ray(address))
            check_nodes(_find_input_directories(images), None)
            return map_on_ray_data(func, jobs, uses_gpu=False, max_batch_size=4, progress=progress)

        yield open_source(
            images, progress, map_on_cluster if is_remote_cluster(address) else map_threaded
        )


def _find_input_directories(images: PathOrUrl) -> list[Path]:
    """Return a list of the nearest existing directory at or above `images`; [] for a URL."""
    if is_url(location := normalise_location(images).removeprefix("file://")):
        return []
    path = Path(location).absolute()
    return [next(parent for parent in (path, *path.parents) if parent.is_dir())]
