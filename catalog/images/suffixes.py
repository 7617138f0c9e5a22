"""File name suffixes of supported and unsupported image formats."""

RAW_SUFFIXES = frozenset(
    "3fr arw cr2 cr3 crw dng erf iiq mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f".split()  # noqa: SIM905
)
DEVELOPED_SUFFIXES = frozenset({"jpg", "jpeg", "jpe", "jfif", "tif", "tiff", "heic", "heif", "hif"})
"""The formats that a camera or a raw converter produces from a raw file."""
IMAGE_SUFFIXES = RAW_SUFFIXES | DEVELOPED_SUFFIXES | {"png", "webp", "avif", "jxl", "bmp", "gif"}
UNSUPPORTED_SUFFIX_REASONS = {
    suffix: f"{suffix.upper()} cannot be read; convert it to {target_format}"
    for target_format, suffixes in [
        ("PNG", "psd xcf svg eps tga pbm pgm ppm pnm"),
        ("TIFF", "jp2 j2k exr hdr dcm czi nd2 lif fits"),
    ]
    for suffix in suffixes.split()
}
