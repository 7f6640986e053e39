"""The dashboard, used as a person would use it."""

import json
import re
import shutil
import signal
import subprocess

import pytest

from tests.dashboard.pages import DATA, card, enter_token, expect, fact, row, shown_job
from tests.support.daemon import Daemon
from tests.support.datasets import write_dataset
from tests.support.scripted import MAIN, assert_whole, hold

MARKUP = """<img src=x onerror=alert(1)> it's "$(touch made)" & `more`"""


def test_the_list_follows_a_job_that_is_cancelled_and_retried(page, daemon):
    page.goto("/")
    page.on("dialog", lambda dialog: dialog.accept())
    job = hold(daemon, "followed", gate="followed-gate")
    expect(row(page, job)).to_contain_text(re.compile(r"350 B of 400 B.*87%.*B/s · .* left"))
    expect(row(page, job).get_by_role("progressbar")).to_have_attribute("value", "0.875")
    row(page, job).get_by_role("button", name="Cancel").focus()
    newer = daemon.run("scripted", destination="newer")
    expect(row(page, newer)).to_contain_text("succeeded")
    page.keyboard.press("Enter")  # the focus has outlived the polls and the new row
    expect(row(page, job)).to_contain_text("cancelled")
    assert daemon.client.get(job).state == "cancelled"
    (daemon.folder / "followed-gate").touch()
    row(page, job).get_by_role("button", name="Retry").click()
    expect(row(page, job)).to_contain_text("succeeded")
    assert_whole(daemon.folder / "followed", daemon.client.get(job).result)


def test_filters_and_pages_are_kept_in_the_url(page, daemon):
    failed = [daemon.run("scripted", destination="paged", fault="error") for _ in range(26)]
    fine = daemon.run("scripted", destination="paged")
    page.goto("/?utm_source=chat")
    expect(row(page, fine)).to_be_visible()
    page.get_by_role("checkbox", name="failed").check()
    page.get_by_label("Kind").select_option("scripted")
    expect(row(page, fine)).to_have_count(0)
    expect(page.locator("tbody tr")).to_have_count(25)
    page.get_by_role("link", name="Older").click()
    expect(row(page, failed[0])).to_contain_text("part 3 is damaged")
    expect(row(page, failed[1])).to_have_count(0)
    expect(page.get_by_role("checkbox", name="failed")).to_be_checked()
    expect(page.get_by_label("Kind")).to_have_value("scripted")
    page.get_by_label("Kind").select_option("merge")
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_a_jobs_page_follows_it_to_its_result_and_deletes_it(page, daemon):
    job = hold(daemon, "watched", gate="watched-gate", text="mind the gap")
    page.goto(f"/jobs/{job.id}")
    expect(page.get_by_role("img", name=re.compile("Throughput of write: peak"))).to_be_visible()
    expect(page.locator(".notice.warning")).to_contain_text("mind the gap")
    (daemon.folder / "watched-gate").touch()
    stamp = daemon.client.wait(job).result["stamp"]
    expect(fact(card(page, "Result"), "Stamp")).to_have_text(stamp)
    expect(card(page, "Phases").locator("li > :first-child")).to_have_text(
        ["plan", "write", "commit"]
    )
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page).to_have_url(f"{daemon.url}/")
    page.goto(f"/jobs/{job.id}")
    expect(page.get_by_role("link", name="Show all jobs")).to_be_visible()


def test_every_field_of_every_kind_has_an_input(page, daemon):
    schemas = daemon.http.get("/openapi.json").json()["components"]["schemas"]
    page.goto("/new")
    for kind, reference in schemas["JobRequest"]["discriminator"]["mapping"].items():
        page.get_by_role("radio", name=kind).check()
        names = page.locator("main form [name]").evaluate_all("all => all.map(one => one.name)")
        fields = schemas[reference.rpartition("/")[2]]["properties"]
        assert set(names) == fields.keys() - {"kind", "dry_run", "watch", "expected_step"}


def test_a_conversion_by_keyboard_with_the_servers_errors_beside_the_fields(page, daemon):
    page.goto("/new")
    page.get_by_label("Source").focus()
    for text in (f" {DATA}/z2-plain-dp3/checkpoint ", "/outside", "zero"):
        page.keyboard.type(text) if text == "zero" else page.keyboard.insert_text(text)
        page.keyboard.press("Tab")
    ranks, destination = page.get_by_label("DP", exact=True), page.get_by_label("Destination")
    for text, complaint in [("", "“Format” zero needs “DP”"), ("two", "valid integer")]:
        page.keyboard.insert_text(text)
        page.keyboard.press("Enter")
        expect(ranks).to_have_accessible_description(re.compile(complaint))
        expect(ranks).to_be_focused()
    ranks.fill("2")
    page.keyboard.press("Enter")
    expect(destination).to_have_accessible_description(re.compile("outside.*roots"))
    expect(ranks).to_have_attribute("aria-invalid", "false")
    destination.fill("resharded/tag")
    page.keyboard.press("Enter")
    job = shown_job(page, daemon)
    assert (job.state, job.request["format"], job.request["dp"]) == ("succeeded", "zero", 2)
    expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")


def test_a_request_comes_back_to_the_form_exactly(page, daemon):
    fields = {"source": ["a.jsonl", "b c.jsonl"], "destination": "copy", "tokenizer": "./t.json"}
    fields |= {"shuffle": True, "seed": 2**62 + 1, "json_keys": ["title", "text"], "priority": -3}
    fields |= {"append_eod": True, "eod_token": "\n", "labels": {"note": ' "a=b"\n', "empty": ""}}
    first = daemon.run("preprocess", **fields)
    page.goto(f"/jobs/{first.id}")
    page.get_by_role("link", name="Edit as a new job").click()
    page.get_by_role("button", name="Submit").click()
    second = shown_job(page, daemon)
    assert second.id != first.id
    assert (second.request, second.priority, second.labels) == (first.request, -3, first.labels)

    page.get_by_role("link", name="Edit as a new job").click()
    expect(page.get_by_label("EOD token")).to_have_value('"\\n"')
    page.get_by_label("EOD token").fill('"\\n\\n"')
    page.get_by_label("Json keys").fill("text,title")
    page.get_by_label("Labels").fill(page.get_by_label("Labels").input_value() + "\nnew = yes")
    page.get_by_role("button", name="Submit").click()
    third = shown_job(page, daemon)
    assert third.request == first.request | {"eod_token": "\n\n", "json_keys": "text,title"}
    assert third.labels == first.labels | {"new": "yes"}

    page.get_by_role("link", name="Edit as a new job").click()
    page.get_by_role("button", name="Submit").click()
    assert shown_job(page, daemon).request == third.request


def test_markup_stays_text_and_the_curl_command_runs(page, daemon):
    job = daemon.run("scripted", destination=MARKUP, text=MARKUP, fault="error")
    page.goto("/")
    expect(row(page, job).locator(".path").last).to_contain_text(MARKUP)
    row(page, job).get_by_role("link").click()
    for style in ("warning", "error"):
        expect(page.locator(f".notice.{style}")).to_contain_text(MARKUP)
    command = card(page, "The same job with curl").locator("pre").text_content()
    assert page.locator("main img").count() == 0
    done = subprocess.run(
        ["sh", "-c", f"{command} --noproxy '*'"], cwd=daemon.folder, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["request"] == job.request
    assert not (daemon.folder / "made").exists()


def test_the_policy_is_strict_and_the_browser_enforces_it(browser, daemon):
    for path in ("/", "/new", "/docs", "/jobs/x", "/assets/main.js"):
        answer = daemon.http.get(path)
        policy = answer.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
        known = {"If-None-Match": answer.headers["etag"]}
        assert daemon.http.get(path, headers=known).status_code == 304
    assert daemon.http.get("/assets/..%2Froutes.py").status_code == 404
    with browser.new_page() as page, pytest.raises(Exception, match="TrustedHTML"):
        page.goto(daemon.url)
        page.evaluate("document.body.innerHTML = '<b>'")


def test_inspect_draws_every_rank_with_its_padding(page, daemon):
    source = daemon.folder / "padded"
    shutil.copytree(DATA / "z2-dp8-padding/checkpoint", source)
    job = daemon.run("inspect", source=str(source), tensors=True)
    page.goto(f"/jobs/{job.id}")
    bars = card(page, "Layout").locator(".shards li")
    expect(bars).to_have_count(8)
    assert job.result["padding"] > 0
    for bar, rank in zip(bars.all(), job.result["ranks"], strict=True):
        assert bar.locator("rect.padding").count() == bool(rank["padding"])
        assert bar.locator("rect.data").count() == bool(rank["elements"])
    next(source.glob("*/*zero_pp_rank_5_*optim_states.pt")).unlink()
    page.goto(f"/jobs/{daemon.run('inspect', source=str(source)).id}")
    expect(bars.filter(has_text="file missing")).to_have_text(re.compile("^rank 5"))
    for shard in source.glob("*/*optim_states.pt"):
        shard.unlink()
    page.goto(f"/jobs/{daemon.run('inspect', source=str(source)).id}")
    expect(bars.filter(has_text="file missing")).to_have_count(8)


def test_a_thousand_ranks_are_drawn_as_tiles(page, daemon):
    job = daemon.run("inspect", source=str(DATA / "z2-plain-dp3/checkpoint"))
    answer = daemon.http.get(f"/v1/jobs/{job.id}").json()
    shard = {"file": "f", "bytes": 9, "elements": 8, "padding": 0}
    ranks = [{**shard, "mp": mp, "dp": dp} for mp in range(2) for dp in range(512)]
    ranks[-2] |= {"elements": 3, "padding": 5}
    ranks[-1] |= {"elements": 0, "padding": 8}
    answer["result"]["ranks"] = ranks
    page.route(f"**/v1/jobs/{job.id}", lambda route: route.fulfill(json=answer))
    page.goto(f"/jobs/{job.id}")
    for style, count in [("data", 1022), ("padded", 1), ("padding", 1)]:
        expect(page.locator(f".tiles .{style}")).to_have_count(count)
    page.locator(".tiles .padded").tap()
    expect(page.locator(".readout").last).to_contain_text("rank 510: 3 elements + 5 padding")


def test_analyze_draws_its_histograms(page, daemon):
    write_dataset(daemon.folder / "tokens", [[7] * 3] * 8 + [[9] * 5] * 4)
    metrics = "seqlen,total_vocab_freq,vocab_rarity"
    job = daemon.run("analyze", source="tokens", destination="analysis", metrics=metrics)
    page.goto(f"/jobs/{job.id}")
    bars = page.get_by_role("img", name="Histogram of seqlen, from 3 to 5").locator("rect")
    expect(bars).to_have_text(["3: 8 samples", "4: 0 samples", "5: 4 samples"])
    assert [float(bar.get_attribute("height")) for bar in bars.all()] == [100, 0, 50]
    bars.last.tap()
    expect(card(page, "seqlen").locator(".readout")).to_have_text("5: 4 samples")
    card(page, "seqlen").get_by_role("group").press("ArrowLeft")
    expect(card(page, "seqlen").locator(".readout")).to_have_text("4: 0 samples")
    expect(page.get_by_role("img", name="Histogram of vocab_rarity")).to_be_visible()
    table = card(page, "total_vocab_freq")  # it has an entry for each token, not for each sample
    expect(table.locator("dl")).to_contain_text("Entries10Total44")
    assert table.get_by_role("img").count() == fact(table, "Samples").count() == 0


def test_the_api_reference_has_every_route(page, daemon):
    paths = daemon.http.get("/openapi.json").json()["paths"]
    page.goto("/docs#ConvertRequest")
    expect(card(page, "ConvertRequest")).to_be_in_viewport()
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    expect(page.locator("section h2:has(.badge)")).to_have_text(routes)


def test_no_page_is_wider_than_a_phone(page, daemon):
    failed = daemon.run("scripted", destination="x" * 200, text="y" * 300, fault="error")
    inspected = daemon.run("inspect", source=str(DATA / "gpt2-z3-dp2/checkpoint"), tensors=True)
    page.set_viewport_size({"width": 320, "height": 640})
    for path in (
        "/",
        "/new?kind=preprocess",
        "/docs",
        f"/jobs/{failed.id}",
        f"/jobs/{inspected.id}",
    ):
        page.goto(path)
        expect(page.locator("main :is(table, pre)").locator("visible=true").first).to_be_visible()
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, path


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.goto("/")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Theme").select_option("light")
    page.reload()
    assert not is_dark()


def test_tokens_and_a_daemon_that_goes_away(page, tmp_path):
    with Daemon(tmp_path, "--read-token", "reader", token="writer", module=MAIN) as daemon:
        job = daemon.run("scripted", destination="out", fault="error")
        page.goto(daemon.url)
        enter_token(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("refused that token")
        enter_token(page, "reader")
        row(page, job).get_by_role("button", name="Retry").click()
        expect(page.locator("#refusal")).to_contain_text("read-only")
        page.get_by_role("button", name="Token").click()
        enter_token(page, "writer")
        expect(page.locator("#refusal")).to_be_empty()
        row(page, job).get_by_role("link").click()
        expect(page.locator("pre")).to_contain_text("Bearer $SHARDMILL_TOKEN")
        assert "writer" not in page.content()

        away = page.get_by_text("The daemon is not answering")
        daemon.process.send_signal(signal.SIGSTOP)  # its port stays open
        expect(away).to_be_visible()
        daemon.process.send_signal(signal.SIGCONT)
        expect(away).to_have_count(0)
        daemon.stop()
        expect(away).to_be_visible()
        expect(page.get_by_role("heading", level=1)).to_contain_text("failed")
        daemon.start()
        expect(away).to_have_count(0)


def test_it_works_below_a_proxys_prefix(page, daemon):
    def strip_prefix(route):
        assert route.request.url.startswith(f"{daemon.url}/mill/")
        route.fulfill(response=route.fetch(url=route.request.url.replace("/mill/", "/", 1)))

    job = daemon.run("scripted", destination="proxied")
    page.route("**/*", strip_prefix)
    page.goto("/mill/")
    row(page, job).get_by_role("link").click()
    expect(page.locator("pre")).to_contain_text(f"{daemon.url}/mill/v1/jobs")
    page.unroute_all(behavior="ignoreErrors")
