"""Write images as a video."""

from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from catalog.runtime.atomic import write_atomically
from catalog.runtime.errors import UserError
from catalog.runtime.resources import get_thread_count

# Players guess the colour matrix of an untagged video, and a wrong guess shifts every hue.
_SRGB_OPTIONS = (
    "-vf scale=out_color_matrix=bt709,"
    "setparams=colorspace=bt709:color_primaries=bt709:color_trc=iec61966-2-1"
)
VIDEO_FORMATS = {
    "mp4": ("libx264", "yuv420p", f"{_SRGB_OPTIONS} -crf 16 -preset veryfast"),
    "webm": ("libvpx-vp9", "yuva420p", f"{_SRGB_OPTIONS} -crf 16 -b:v 0 -cpu-used 5"),
    "mov": ("png", "rgba", ""),
}
"""The codec, pixel format and ffmpeg options for each file suffix."""


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Encode one or more (h, w, 3 or 4) uint8 `frames` in the format of `path`'s suffix.

    Raise UserError if the written video is truncated.
    """
    codec, pixel_format, options = VIDEO_FORMATS[path.suffix[1:]]
    frames = iter(frames)
    first_frame = next(frames)
    # Chroma subsampling requires an even width and height.
    pad_y, pad_x = (side % 2 * pixel_format.startswith("yuv") for side in first_frame.shape[:2])
    with write_atomically(path.absolute()) as temporary_path:
        writer = imageio_ffmpeg.write_frames(
            temporary_path,
            (first_frame.shape[1] + pad_x, first_frame.shape[0] + pad_y),
            pix_fmt_in="rgba" if first_frame.shape[2] == 4 else "rgb24",
            pix_fmt_out=pixel_format,
            fps=fps,
            quality=None,
            codec=codec,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=[*options.split(), "-threads", str(get_thread_count())],
        )
        frame_count = 0
        with closing(writer):
            writer.send(None)
            for frame in chain([first_frame], frames):
                writer.send(np.pad(frame, ((0, pad_y), (0, pad_x), (0, 0)), "edge").tobytes())
                frame_count += 1
        # imageio_ffmpeg ignores ffmpeg's exit status, so verify the frame count.
        if imageio_ffmpeg.count_frames_and_secs(temporary_path)[0] != frame_count:
            raise UserError(f"{path.name} was truncated. Check the free disk space.")
