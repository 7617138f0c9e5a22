"""Contact sheet rendering."""

import numpy as np

from catalog.images.contact_sheet import TILE_SIZE, render_contact_sheet


def test_tiles_preserve_aspect_ratio_and_alpha():
    red, transparent = np.full((10, 20, 4), (255, 0, 0, 255)), np.full((900, 3, 4), (0, 255, 0, 0))
    sheet = render_contact_sheet(
        [red.astype(np.uint8), transparent.astype(np.uint8)], ["", "x" * 5000]
    )
    assert sheet.dtype == np.uint8
    assert (sheet == (255, 0, 0)).all(2).sum() == TILE_SIZE * TILE_SIZE // 2
    assert not (sheet == (0, 255, 0)).all(2).any()


def test_caption_markup_is_rendered_literally():
    def sum_darkness(caption):
        return (255 - render_contact_sheet([np.full((4, 4, 4), 255, np.uint8)], [caption])).sum()

    assert sum_darkness("<i>a</i> & <") > 3 * sum_darkness("a") > 0
