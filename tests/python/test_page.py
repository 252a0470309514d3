"""The page of kvtide replay --html, in a real browser."""

import html.parser
import shutil
import subprocess

import numpy as np
import PIL.Image
import pytest
import safetensors.numpy

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")

HOSTILE = '"><script>document.write(1)</script><img src=x> &amp; é'


class Dom(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def browse(page, *options):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--disable-dev-shm-usage", f"--user-data-dir={page.parent / 'profile'}"]
    return subprocess.run(
        [CHROMIUM, *flags, *options, page.as_uri()], capture_output=True, check=True, timeout=120
    ).stdout.decode()


def test_the_page_draws_every_policy_and_tier(replay, real_trace, tmp_path):
    replay(real_trace, "--budget", "20%,30%", "--html", tmp_path / "page.html")
    browse(tmp_path / "page.html", f"--screenshot={tmp_path / 's.png'}", "--window-size=1100,1800")
    pixels = np.asarray(PIL.Image.open(tmp_path / "s.png").convert("RGB"))
    lines = {"0072b2": 400, "d55e00": 400, "444444": 400, "cc79a7": 400}
    tiers = {"d1452b": 20000, "f4bd58": 20000, "e4ebf3": 20000}
    for colour, least in (lines | tiers).items():
        assert (pixels == list(bytes.fromhex(colour))).all(-1).sum() > least, colour


def test_names_stay_text_and_nothing_is_fetched(replay, real_trace, tmp_path):
    tensors = safetensors.numpy.load_file(real_trace)
    good, bad = tmp_path / "<b>good.safetensors", tmp_path / "bad"
    safetensors.numpy.save_file(tensors, good, {"model": HOSTILE})
    safetensors.numpy.save_file(tensors, bad, {"format_version": "<u>2</u>"})
    reports = replay(good, bad, "--html", tmp_path / "page.html")
    dom = Dom(browse(tmp_path / "page.html", "--dump-dom"))
    assert not {"script", "img", "b", "u", "link"} & set(dom.tags)
    assert not {"src", "href"} & dom.attributes
    for text in (HOSTILE, good.name, *(report["verdict"]["explanation"] for report in reports)):
        assert text in dom.text
