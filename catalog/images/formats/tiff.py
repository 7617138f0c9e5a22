"""Decode TIFF: select the image among the file's pages, and check that its data is complete."""

import io
import logging
import re
import struct
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import pyvips

from catalog.images.formats.base import (
    MAX_PIXELS,
    TRAILING_ZEROS_WARNING,
    ZERO_RUN_LENGTH,
    CorruptImageError,
    ImageDecoder,
    UnsupportedImageError,
)
from catalog.images.formats.jpeg import EOI_MARKER, check_jpeg_segment
from catalog.images.formats.raw import RawDecoder
from catalog.images.formats.tiff_channels import (
    JPEG,
    LAB,
    YCBCR,
    composite_channels,
    convert_page_samples,
)
from catalog.images.formats.zero_fill import check_uncompressed_tail

MAX_PAGE_COUNT, MAX_SAMPLE_COUNT = 10_000, 5 * MAX_PIXELS
OLD_JPEG = 6
_LZW_AND_ZSTD, _JPEG_2000 = (5, 34926, 50000), (33003, 33004, 33005, 34712)
"""Values of the Compression tag."""
_LAYOUT_TAGS = {*range(256, 263), 266, 273, 274, 277, 278, 279, 284, 317, 320, *range(322, 340)}
"""The tags that are required to interpret the pixel data."""
_PAGE_AXES = "Y", "X"
_RAW_PHOTOMETRICS, _RAW_CODECS, _RAW_TAGS = (32803, 34892), (32767, 34713, 65535), (50706, 0x7000)

# This module checks the conditions that tifffile logs, and reports them with the file name.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def create_tiff_or_raw_decoder(data: bytes) -> ImageDecoder:
    """Return a raw decoder if any page of `data` is camera raw, and otherwise a TIFF decoder.

    DNG, NEF, ARW and other raw formats have a TIFF header, often with a small preview page.
    """
    from tifffile import TiffFile

    file = TiffFile(io.BytesIO(data), _multifile=False)
    pages = _list_all_pages(file)
    if not any(map(_is_raw, pages)):
        _check_tags(file, pages)
        return TiffDecoder(data, file, pages)
    decoder = RawDecoder(data)
    for page in (page for page in pages if _is_raw(page) and not page.is_reduced):
        if any(segment.endswith(bytes(ZERO_RUN_LENGTH)) for segment in _iter_segments(page, data)):
            decoder.integrity_warning = TRAILING_ZEROS_WARNING
    return decoder


def _is_raw(page: Any) -> bool:
    has_tag = any(code in page.tags for code in _RAW_TAGS)
    return has_tag or page.photometric in _RAW_PHOTOMETRICS or page.compression in _RAW_CODECS


class TiffDecoder(ImageDecoder):
    """Decodes the largest image of a TIFF file."""

    def __init__(self, data: bytes, file: Any, pages: list[Any]) -> None:
        """`file` is `data` parsed by tifffile, and `pages` are all its pages and sub-IFDs."""
        # Threads that decode the same image share the file position.
        file.filehandle.set_lock(True)
        self._file = file
        self._pages, warning = self._select_pages(file, pages)
        super().__init__(data)
        if warning:
            self.warnings.add(warning)

    def __reduce__(self) -> tuple:
        # TiffFile holds a lock, so it cannot be pickled.
        return create_tiff_or_raw_decoder, (self.data,)

    def read_header(self) -> None:
        first_page = self._pages[0]
        self.height, self.width = first_page.imagelength, first_page.imagewidth
        if len(self._pages) * first_page.size > max(MAX_SAMPLE_COUNT, 5 * self.height * self.width):
            raise UnsupportedImageError(
                f"it exceeds the limit of {MAX_SAMPLE_COUNT:,} samples; downscale it"
            )
        self.orientation = int(first_page.tags.valueof("Orientation", 1))
        self.icc_profile = first_page.tags.valueof("InterColorProfile", b"")
        self.significant_bits = _read_significant_bits(self._file, first_page)
        # EXIF uses the TIFF structure and tags, so the file is its own EXIF block.
        self.exif = self.data

    def decode_image(self, shrink_factor: int) -> pyvips.Image:
        for page in self._pages:
            self._check_page(page)
        first_page = self._pages[0]
        if _needs_libtiff(first_page):
            return pyvips.Image.tiffload_buffer(self.data, page=first_page.index, fail_on="error")
        planes = [page.asarray(squeeze=False, maxworkers=1) for page in self._pages]
        # From (separate samples, depth, h, w, interleaved samples) to (h, w, samples).
        shape = self.height, self.width, -1
        planes = [np.moveaxis(samples[:, 0], 0, -1).reshape(shape) for samples in planes]
        if first_page.photometric == LAB and planes[0].dtype.kind == "i":
            planes = [planes[0].view(f"u{planes[0].itemsize}")]
        if planes[0].dtype.kind not in "ub" or planes[0].itemsize > 2:
            # These sample formats are usable only as masks.
            return pyvips.Image.new_from_array(np.dstack(planes).astype(np.float32))
        if len(planes) > 1:
            return composite_channels(
                np.dstack(planes), first_page.bitspersample, self._file, self.warnings
            )
        return convert_page_samples(
            planes[0], first_page, self.significant_bits, shrink_factor, self.warnings
        )

    @staticmethod
    def _select_pages(file: Any, all_pages: list[Any]) -> tuple[list[Any], str]:
        """Return the largest image's page, or one per channel, and a warning about unused pages."""
        image_pages = [page for page in all_pages if not page.is_mask]
        largest = max(image_pages, key=lambda page: page.imagelength * page.imagewidth)
        pages, page_count = [largest], len(image_pages)
        if (file.is_imagej or file.is_ome) and largest.samplesperpixel == 1:
            series = max(file.series, key=lambda series: series.keyframe.size)
            sizes = zip(series.axes, series.shape, strict=True)
            stack_sizes = {axis: size for axis, size in sizes if axis not in _PAGE_AXES}
            page_count = max(page_count, prod(stack_sizes.values()))
            if "C" in stack_sizes and (file.imagej_metadata or {}).get("mode") != "grayscale":
                if len(series) < page_count:
                    raise UnsupportedImageError("it lists only its first channel; save it as RGB")
                indices = np.arange(prod(stack_sizes.values())).reshape(*stack_sizes.values())
                indices = indices[tuple(slice(None) if axis == "C" else 0 for axis in stack_sizes)]
                pages = [series[index].aspage() for index in indices.tolist()]
        if page_count == len(pages):
            return pages, ""
        unused_count = page_count - len(pages)
        others = "other page is" if unused_count == 1 else f"{unused_count:,} other pages are"
        return pages, f"only its first largest image is read; its {others} not used"

    def _check_page(self, page: Any) -> None:
        """Raise if the compression of `page` is unsupported, or its data is missing or corrupt."""
        from tifffile import TIFF

        if page.compression not in TIFF.DECOMPRESSORS:
            raise UnsupportedImageError(f"its compression {page.compression:d} is unknown; use LZW")
        if page.is_contiguous and not page.is_tiled:
            row_bytes = page.imagewidth * page.shaped[-1] * page.dtype.itemsize
            row_count = page.nbytes // row_bytes
            check_uncompressed_tail(self.data, page.dataoffsets[0], row_count, row_bytes)
        if page.compression == 1 and len(page.dataoffsets) == 1 and not page.is_subsampled:
            # Some writers store a wrong byte count for a single uncompressed strip, so compute it.
            length = page.size * np.max(page.bitspersample) // 8
            if not 0 < page.dataoffsets[0] <= len(self.data) - length:
                raise CorruptImageError
            return
        if len(page.dataoffsets) < prod(page.chunked):
            raise CorruptImageError
        for segment in _iter_segments(page, self.data):
            if page.compression == JPEG:
                check_jpeg_segment(page.jpegtables, segment)
            # These codecs have no checksum. LZW and ZSTD never produce a long run of zeros.
            has_zero_run = page.compression in _LZW_AND_ZSTD and bytes(ZERO_RUN_LENGTH) in segment
            if has_zero_run or (
                page.compression in _JPEG_2000 and EOI_MARKER not in segment[-ZERO_RUN_LENGTH:]
            ):
                raise CorruptImageError
            if page.compression in _LZW_AND_ZSTD and segment.endswith(bytes(4)):
                self.integrity_warning = TRAILING_ZEROS_WARNING


def _needs_libtiff(page: Any) -> bool:
    """Return whether `page` has a colour layout that tifffile cannot assemble."""
    if page.compression == JPEG:
        return page.planarconfig > 1
    return page.compression == OLD_JPEG or (page.photometric == YCBCR and page.is_subsampled)


def _iter_segments(page: Any, data: bytes) -> Iterator[bytes]:
    """Yield the strips or tiles of `page`. Raise if one is missing; tifffile would zero-fill it."""
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=True):
        if not 0 < start < start + length <= len(data):
            raise CorruptImageError
        yield data[start : start + length]


def _list_all_pages(file: Any) -> list[Any]:
    """Return all pages of `file`, including sub-IFDs."""
    if len(file.pages) > MAX_PAGE_COUNT:
        raise UnsupportedImageError(f"it has over {MAX_PAGE_COUNT:,} pages; save the image alone")
    pages = [page.aspage() for page in file.pages]
    for page in pages.copy():
        sub_pages = [sub_page.aspage() for sub_page in page.pages or ()]
        if len(sub_pages) < len(page.subifds or ()) or len(pages) > MAX_PAGE_COUNT:
            raise CorruptImageError
        pages += sub_pages
    return pages


def _check_tags(file: Any, pages: list[Any]) -> None:
    """Raise CorruptImageError for a missing page or tag, which tifffile would silently skip."""
    layout, handle = file.tiff, file.filehandle

    def read_number(struct_format: str, offset: int) -> int:
        handle.seek(offset)
        return struct.unpack(struct_format, handle.read(struct.calcsize(struct_format)))[0]

    if read_number(layout.offsetformat, file.pages.next_page_offset):
        raise CorruptImageError
    for page in pages:
        count = read_number(layout.tagnoformat, page.offset)
        tags_offset = page.offset + layout.tagnosize
        offsets = (tags_offset + index * layout.tagsize for index in range(count))
        codes = {read_number(f"{layout.byteorder}H", offset) for offset in offsets}
        if not count or 0 in codes or any(code not in page.tags for code in codes & _LAYOUT_TAGS):
            raise CorruptImageError


def _read_significant_bits(file: Any, page: Any) -> int | None:
    """Return the declared significant bits of 16-bit samples, or None if undeclared.

    Return 16, which disables rescaling, if `page` is not 16-bit grey or RGB.
    """
    if page.bitspersample != 16 or page.photometric not in (0, 1, 2):
        return 16
    if significant := re.search(r'SignificantBits="(\d+)"', file.ome_metadata or ""):
        return int(significant[1]) if significant[1] != "16" else None
    # Some writers store the brightest pixel in this tag, so accept only values of 2**n - 1.
    tag_value = page.tags.valueof("MaxSampleValue", page.tags.valueof("SMaxSampleValue", 0))
    maximum = int(np.min(tag_value))
    return maximum.bit_length() if 0 < maximum < 65535 and not maximum & (maximum + 1) else None
