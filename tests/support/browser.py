"""Open a report in Chromium, and check its layout on a laptop, on a phone and in print."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
A4_WIDTH = 688  # in CSS pixels, within the page's margins
MEASURE_LAYOUT = """() => {
  const select = selector => [...document.querySelectorAll(selector)];
  const hasText = element => [...element.childNodes].some(n => n.nodeType == 3 && n.data.trim());
  const fontSize = element => parseFloat(getComputedStyle(element).fontSize);
  return {
    right: Math.max(
      document.documentElement.scrollWidth,
      ...select('img, td').map(element => element.getBoundingClientRect().right)),
    points: 0.75 * Math.min(...select('body *').filter(hasText).map(fontSize)),
    hidden: select('td').filter(cell => !cell.checkVisibility()).length,
    wrapped: select('td small').filter(e => e.offsetHeight > 2 * fontSize(e)).length,
    scripts: select('script').length,
  };
}"""


@contextmanager
def launch_chromium():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


def assert_legible(page, path):
    """Assert that nothing in the report at `path` is cut, wrapped in a figure or under 8 points."""
    page.goto(path.as_uri())
    for media, width in [("print", A4_WIDTH), ("screen", 390), ("screen", 1280)]:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 720})
        layout = page.evaluate(MEASURE_LAYOUT)
        assert layout["right"] <= width, media
        assert layout["points"] >= 8
        assert (layout["wrapped"], layout["scripts"]) == (0, 0)
        assert media == "screen" or not layout["hidden"]
