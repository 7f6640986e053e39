"""What the pages say of a job is true, also after a stall, an outage or a set-back."""

import datetime
import re
import time

from tests.dashboard.pages import card, expect, fact, row
from tests.support.daemon import PATIENCE_SECONDS, Daemon, wait_until
from tests.support.scripted import MAIN, TASK_BYTES, TASKS, held, hold


def test_a_stalled_job_loses_its_rate_and_no_time_comes_from_the_browsers_clock(page, daemon):
    page.clock.set_system_time(datetime.datetime.now() + datetime.timedelta(days=3))
    job = hold(daemon, "stalled", gate="stalled-gate")
    page.goto(f"/jobs/{job.id}")
    progress = page.locator(".progress")
    expect(progress).to_contain_text(re.compile("B/s · .* left"))
    expect(fact(page, "Running for")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    chart = page.get_by_role("group", name="Rate in bytes")
    chart.tap()
    expect(chart.locator(".readout")).to_have_text(re.compile(r"s: (plan|write), .*/s"))
    expect(progress).to_contain_text("No progress at the moment")
    expect(progress).not_to_contain_text("left")
    expect(chart.locator(".readout")).to_contain_text("/s")  # it has outlasted the polls
    page.goto("/")
    expect(row(page, job).locator("time")).to_have_text(re.compile(r"just now|\d min ago"))
    daemon.client.cancel(job)


def test_a_job_that_is_set_back_keeps_its_bar_and_ends_with_its_whole_sums(page, tmp_path):
    with Daemon(tmp_path, "--max-running", 1, module=MAIN) as daemon:
        job = hold(daemon, "out")
        urgent = daemon.client.submit("scripted", destination="urgent", gate="gate", priority=1)
        daemon.stop()
        away_since = time.time()
        daemon.start()
        wait_until(lambda: held(daemon, urgent))
        page.goto(daemon.url)
        expect(row(page, job)).to_contain_text(re.compile("queued.*87%.*Waiting to resume"))
        row(page, job).get_by_role("link").click()
        expect(page.locator(".progress progress")).to_have_attribute("value", "0.875")
        away = time.time() - away_since
        (tmp_path / "gate").touch()
        job = daemon.client.wait(job, PATIENCE_SECONDS)
        assert job.result["stats"]["skipped_tasks"] == TASKS - 1
        assert job.bytes_written == TASKS * TASK_BYTES
        expect(fact(page, "Written")).to_have_text("400 B")
        assert 0 < job.seconds_running <= (job.finished_at - job.started_at).total_seconds() - away
        assert all(sample.seconds <= job.seconds_running + 0.01 for sample in job.throughput)
        number, unit = fact(page, "Took").text_content().split()[:2]
        assert float(number) / (1000 if unit == "ms" else 1) < job.seconds_running + 0.6
        expect(card(page, "Phases of the latest attempt")).to_be_visible()


def test_a_long_path_keeps_its_end(page, daemon):
    source = "/".join(["experiments-of-the-last-winter"] * 8) + "/checkpoint-4200"
    job = daemon.run("inspect", source=source)
    page.goto("/")
    for width in (1280, 320):
        page.set_viewport_size({"width": width, "height": 640})
        for part in (".path", ".fault"):
            expect(shown := row(page, job).locator(part)).to_contain_text("winter/checkpoint-4200")
            assert shown.evaluate("one => one.scrollHeight <= one.clientHeight"), (width, part)


def test_jobs_are_found_by_label_source_parent_and_prefix(page, daemon):
    first = daemon.run("inspect", source="runs/a", labels={"team": "a&b <i>", "step": "1"})
    second = daemon.run("inspect", source="runs/b", labels={"team": "a&b <i>"})
    page.goto(f"/jobs/{first.id[:10]}")
    page.get_by_role("link", name="team=a&b <i>").click()
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(2)
    page.get_by_label("Label", exact=True).last.fill("step")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    expect(row(page, first)).to_be_visible()
    page.goto("/")
    page.get_by_label("Source", exact=True).fill("runs/b")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    page.reload()
    expect(row(page, second)).to_be_visible()
    page.get_by_label("Parent").fill(first.id[:10])
    page.keyboard.press("Enter")
    expect(page.get_by_text("No job matches")).to_be_visible()
