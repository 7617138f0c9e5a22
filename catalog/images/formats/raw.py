"""Develop camera raw files so that linear pixel values stay proportional to sensor values."""

import io
from typing import Any

import pyvips

from catalog.images.formats.base import ImageDecoder, UnsupportedImageError, array_to_vips

_ORIENTATIONS = 1, 2, 4, 3, 5, 8, 6, 7
"""The EXIF orientation for each LibRaw `flip` value."""
_SRGB_CURVE = 2.4, 12.92


class RawDecoder(ImageDecoder):
    """Develops a raw file with LibRaw, cropped like the camera's JPEG."""

    significant_bits = 16
    crop_origin: tuple[int, int]

    def read_header(self) -> None:
        with self._open_file() as raw:
            sizes = raw.sizes
        self.sensor_size = sizes.height, sizes.width
        # Annotations may have been drawn on the camera's JPEG, which excludes the sensor's margins.
        corner = (
            sizes.crop_top_margin - sizes.top_margin,
            sizes.crop_left_margin - sizes.left_margin,
        )
        crop_size = sizes.crop_height, sizes.crop_width
        spans = zip(corner, crop_size, self.sensor_size, strict=True)
        is_valid_crop = all(0 <= start < start + side <= limit for start, side, limit in spans)
        self.crop_origin, (self.height, self.width) = (
            (corner, crop_size) if is_valid_crop else ((0, 0), self.sensor_size)
        )
        self.orientation, self.exif = _ORIENTATIONS[sizes.flip % 8], self.data
        self.warnings.add(
            "raw is developed without auto-brightness, so it is darker than the camera's JPEG"
        )

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        with self._open_file() as raw:
            planes = raw.postprocess(
                half_size=shrink_factor > 1,
                # If the file has no white balance, LibRaw would estimate one per image.
                use_camera_wb=raw.camera_whitebalance[0] > 0,
                no_auto_bright=True,
                # Otherwise LibRaw maps the brightest pixel to white if it is near saturation.
                adjust_maximum_thr=0,
                gamma=_SRGB_CURVE,
                output_bps=16,
                user_flip=0,
            )
        step = round(self.sensor_size[0] / len(planes))
        if planes.shape[:2] != tuple(-(-side // step) for side in self.sensor_size):
            raise UnsupportedImageError(
                "its sensor's pixels are not on a square grid; develop it as a TIFF"
            )
        top, left, height, width = (
            value // step for value in (*self.crop_origin, self.height, self.width)
        )
        return array_to_vips(planes[top : top + height, left : left + width])

    def _open_file(self) -> Any:
        import rawpy

        try:
            return rawpy.imread(io.BytesIO(self.data))
        except rawpy.LibRawFileUnsupportedError:
            reason = "it is corrupt, or a raw format unsupported by LibRaw; convert it to DNG"
            raise UnsupportedImageError(reason) from None
