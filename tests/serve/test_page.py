"""The page at /, in a real browser."""

import shutil

import pytest

from sasrec_fast import Recommender
from sasrec_fast.data import shop_log
from sasrec_fast.serve import create_app

MARKUP = "<img src=x onerror=document.title=1>Tent</b>"


@pytest.fixture
def page():
    browsers = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, browsers)), None)):
        pytest.skip("no Chromium or Chrome is on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with playwright.chromium.launch(executable_path=path, args=offline) as browser:
            yield browser.new_page()


def test_a_visitor_searches_builds_a_history_and_sees_the_reasons(page, listening):
    from playwright.sync_api import expect

    def shows(history, **more):
        found = model.recommend(history, **more)
        expect(page.locator("#list bdi")).to_have_text([model.titles.get(item, item) for item in found.items])
        return model.explain(history, found.items, **more)

    expect.set_options(timeout=60_000)
    model = Recommender(dim=16, blocks=1, epochs=2).fit(shop := shop_log(300))
    model.add_titles({"tent": MARKUP, "sleeping-bag": "Sleeping bag"})
    model.use_log(shop)
    fetched, faults = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    with listening(create_app(model, key="secret")) as port:
        page.goto(home := f"http://127.0.0.1:{port}/")
        page.get_by_label("This server needs its key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#remark")).to_contain_text("popular")
        page.get_by_label("Find items").fill("tent onerror")
        expect(page.locator("#matches bdi")).to_have_text([MARKUP])
        page.locator("#matches button").click()
        expect(page.locator("#history bdi")).to_have_text([MARKUP])
        for place, why in enumerate(shows(["tent"])):
            expect(page.locator("#list small").nth(place)).to_contain_text(why.reasons[0])
        expect(page.locator("#list")).to_contain_text(f"often follows {MARKUP}")
        assert page.locator("img").count() == 0 and page.title() == "Try the model"

        page.locator("#history button").click()
        shows([])
        page.get_by_label("A customer's id").fill("customer-7")
        page.keyboard.press("Enter")
        shows([], user="customer-7")
    assert not faults and all(url.startswith(home) for url in fetched)
