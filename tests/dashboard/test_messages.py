"""Messages show while they are true, and nothing is changed without a word."""

import re
import subprocess

from tests.dashboard.pages import button, enter_token, expect, hold_posts, row
from tests.support.daemon import Daemon
from tests.support.scripted import MAIN, assert_whole, hold


def test_retrying_a_job_that_overwrites_asks_first(page, daemon):
    old = daemon.run("scripted", destination="kept", overwrite=True, fault="error")
    newer, asked = daemon.run("scripted", destination="kept"), []
    page.goto("/")
    page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    button(row(page, old), "Retry").click()
    assert f"{daemon.folder}/kept, even a newer one" in asked[0]
    expect(button(row(page, old), "Retry")).to_have_text("Retry")
    assert daemon.client.get(old).attempts == 1
    assert_whole(daemon.folder / "kept", newer.result)


def test_a_button_shows_that_it_waits_and_a_failure_goes_when_the_job_moves_on(page, daemon):
    job = hold(daemon, "slow", gate="slow-gate")
    next_post, refusal = hold_posts(page, "**/v1/jobs/*/*"), page.locator("#refusal")
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"/jobs/{job.id}")
    (cancel := button(page, "Cancel")).click()
    with page.expect_response(f"**/v1/jobs/{job.id}"):  # a poll draws the button anew
        expect(cancel).to_have_text("Cancelling…")
    expect(cancel).to_be_disabled()
    next_post().abort("timedout")
    expect(refusal).to_contain_text("may or may not have taken effect")
    cancel.click()
    next_post().fulfill(status=503, json={"detail": "the database is away"})
    expect(refusal).to_contain_text("Cancel failed. The database is away")
    daemon.client.cancel(job)
    (retry := button(page, "Retry")).click()
    expect(refusal).to_be_empty()
    expect(retry).to_have_text("Retrying…")
    next_post().fulfill(status=429, json={"detail": "the queue is full"})
    expect(refusal).to_contain_text("Retry failed")
    (daemon.folder / "slow-gate").touch()
    daemon.client.retry(job)
    expect(refusal).to_be_empty()


def test_the_form_asks_for_a_token_and_forgetting_it_clears_every_tab(page, tmp_path):
    with Daemon(tmp_path, "--read-token", "reader", token="writer", module=MAIN) as daemon:
        job, dialog = daemon.run("scripted", destination="out"), page.get_by_role("dialog")
        page.goto(f"{daemon.url}/new?kind=inspect")
        button(dialog, "Close").click()
        expect(page.locator("pre")).to_contain_text("Bearer $SHARDMILL_TOKEN")
        button(page, "Token").click()
        enter_token(page, "wrong")
        expect(dialog).to_contain_text("refused that token")
        enter_token(page, "reader")
        button(page, "Submit").click()
        expect(page.get_by_text("This token is read-only")).to_be_visible()
        button(page, "Token").click()
        enter_token(page, "writer")
        expect(page.get_by_text("This token is read-only")).to_have_count(0)

        other = page.context.new_page()
        other.goto(daemon.url)
        enter_token(other, "writer")
        expect(row(other, job)).to_be_visible()
        button(page, "Token").click()
        button(dialog, "Forget it").click()
        expect(other.get_by_role("dialog")).to_contain_text("needs a token")
        expect(row(other, job)).to_have_count(0)


def test_a_slip_in_the_url_or_a_lost_script_gives_a_page_that_helps(page, daemon):
    job = daemon.run("inspect", source="slashed")
    for path, heading in [
        ("/new/?kind=merge", "New job"),
        ("/docs/", "HTTP API"),
        (f"/jobs/{job.id}/", f"inspect {job.id[:8]}"),
        ("/jobs/", "Jobs"),
    ]:
        page.goto(path)
        expect(page.get_by_role("heading", level=1)).to_contain_text(heading)
        assert ("kind=merge" in path) == ("kind=merge" in page.url)
    assert page.goto("/no/such/page").status == 404
    page.get_by_role("link", name="Show all jobs").click()
    expect(row(page, job)).to_be_visible()
    with page.context.new_page() as broken:
        for script in ("dom", "list"):  # one that the page imports at once, and one that it picks
            broken.route(f"**/{script}.js", lambda route: route.abort(), times=1)
            broken.goto("/")
            expect(broken.get_by_text("scripts have not loaded")).to_be_visible()
        broken.get_by_role("link", name="reload the page").click()
        expect(row(broken, job)).to_be_visible()


def test_the_references_loop_waits_through_answers_of_a_running_job(page, daemon):
    job = hold(daemon, "awaited", gate="awaited-gate")
    page.goto("/docs")
    section = page.locator("#get_job")
    expect(section).to_contain_text(re.compile("still queued or running comes back"))
    loop = section.locator("pre").text_content().replace("wait=60", "wait=0")
    script = f"ID={job.id}; export no_proxy='*'; " + loop.replace("do :", "do touch awaited-gate")
    printed = subprocess.check_output(["sh", "-c", script], cwd=daemon.folder, timeout=100)
    assert b'"state":"succeeded"' in printed
