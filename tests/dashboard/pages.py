"""Finds things on the dashboard's pages."""

import re
from pathlib import Path

import pytest

expect = pytest.importorskip("playwright.sync_api").expect

DATA = Path(__file__).parents[1] / "data"


def row(page, job):
    return page.locator(f'tr[data-key="{job.id}"]')


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def fact(scope, name):
    return scope.locator(f'dt:text-is("{name}") + dd')


def button(scope, name):
    return scope.get_by_role("button", name=name)


def shown_job(page, daemon):
    expect(page).to_have_url(re.compile(r"/jobs/[0-9a-f]{32}$"))
    return daemon.client.wait(page.url.rpartition("/")[2])


def enter_token(page, token):
    page.get_by_role("dialog").get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def hold_posts(page, pattern):
    """Returns a function that gives the next POST, which waits to be let through or dropped."""
    held = []

    def hold(route):
        return held.append(route) if route.request.method == "POST" else route.continue_()

    def next_post():
        while not held:
            page.wait_for_timeout(20)
        return held.pop(0)

    page.route(pattern, hold)
    return next_post
