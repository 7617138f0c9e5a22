"""Workbench and explorer smoke tests in Firefox. Only `make test-firefox` collects this file."""

import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

import eyespot
from browser_helpers import start_server
from catalog.images.codec import Photo
from synthetic_scenes import write_moths_with_card


@pytest.fixture(scope="module")
def firefox():
    executables = [
        shutil.which("firefox") or shutil.which("firefox-esr"),
        shutil.which("geckodriver"),
    ]
    assert all(executables), "Put firefox and geckodriver on PATH."
    options = webdriver.FirefoxOptions()
    options.binary_location = executables[0]
    options.add_argument("--headless")
    # An unreachable proxy blocks Firefox's background services. Loopback requests bypass it.
    for name, value in {
        "type": 1,
        "socks": "127.0.0.1",
        "socks_port": 9,
        "socks5_remote_dns": True,
        "failover_direct": False,
    }.items():
        options.set_preference(f"network.proxy.{name}", value)
    with webdriver.Firefox(options, webdriver.FirefoxService(executables[1])) as driver:
        driver.set_window_size(1280, 900)
        yield driver


def wait_for_element(firefox, xpath):
    return WebDriverWait(firefox, 60).until(lambda driver: driver.find_element(By.XPATH, xpath))


def test_workbench_loads_table_and_saves_corrected_mask(firefox, tmp_path):
    write_moths_with_card(image_directory := tmp_path / "photos", 4)
    (tmp_path / "labels.csv").write_text("file,label\nm00,a\nm01,a\nm02,b\nm03,b\n")
    with eyespot.open(image_directory, settings={"segment.backbone": "/no/network"}) as url:
        firefox.get(url)
        wait_for_element(firefox, "//input[@type='file']").send_keys(str(tmp_path / "labels.csv"))
        assert wait_for_element(firefox, "//tr[td='m02.png']").text == "m02.png b"
        wait_for_element(firefox, "//nav/a[contains(., 'Masks')]").click()
        wait_for_element(firefox, "//p[contains(., 'up to date')]")
        wait_for_element(firefox, "//button[@title='m00.png']").click()
        wait_for_element(firefox, "//button[.='Not specimen']").click()
        viewer = wait_for_element(firefox, "//*[@role='application']")
        y_offset = round(-0.45 * viewer.size["height"])
        stroke = webdriver.ActionChains(firefox).move_to_element_with_offset(viewer, -150, y_offset)
        stroke.click_and_hold().move_by_offset(60, 0).release().perform()
        wait_for_element(firefox, "//button[.='Save this mask']").click()
        wait_for_element(firefox, "//small[.='your mask']")
    mask = Photo.from_path(
        image_directory / "eyespot-study" / "masks" / "m00.png.png"
    ).decode_rgba()[..., 0]
    assert not mask[3:9, 44:76].any() and mask[50, 80]


def test_explorer_opens_uploaded_photograph(firefox):
    fixture_directory = Path(__file__).parents[1] / "format" / "1"
    with start_server(eyespot.load(fixture_directory / "model")) as url:
        firefox.get(url)
        wait_for_element(firefox, "//main[not(@hidden)]")
        wait_for_element(firefox, "//input[@type='file']").send_keys(
            str(fixture_directory / "moth0000.png")
        )
        assert "moth0000.png" in wait_for_element(firefox, "//aside//h2").text
        wait_for_element(firefox, "(//aside//img)[3]")
        assert not firefox.find_elements(By.CSS_SELECTOR, "main .problem")
