"""A watch, from the form to its steps."""

import re

from tests.dashboard.pages import button, card, expect
from tests.watch.runs import TAG, save


def test_a_watch_shows_its_steps_as_they_come(page, daemon):
    page.goto("/new?kind=watch")
    expect(page.locator('[name="keep"]')).to_be_visible()
    expect(button(page, "Dry run")).to_have_count(0)
    page.locator('[name="format"]').select_option("torch")
    page.get_by_text("More options").click()
    typed = {"source": "run", "destination": "eval/{step}", "keep": "1", "interval": "0.1"}
    for name, text in typed.items():
        page.locator(f'[name="{name}"]').fill(text)
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"/jobs/[0-9a-f]{32}$"))
    steps, address = card(page, "Steps"), page.url
    expect(steps).to_contain_text("no checkpoint yet")
    for step in (1, 2, 3):
        folder = save(TAG, daemon.folder / f"saving/global_step{step}")
        if step == 2:
            next(folder.glob("*rank_1_*")).unlink()
    (daemon.folder / "saving").rename(daemon.folder / "run")
    expect(steps.locator(".badge")).to_have_text(["converted", "damaged", "removed"])
    expect(steps.locator("tbody tr").nth(1)).to_contain_text("rank_1")
    expect(page.get_by_label("Overview")).to_contain_text("2 converted")
    steps.locator("tbody a").first.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    page.goto(address)
    steps.get_by_role("link", name="All jobs of this watch").click()
    expect(page.locator("tr[data-key]")).to_have_count(2)
    page.goto(address)
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Cancel").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("cancelled")
    expect(steps.locator(".badge")).to_have_count(3)
