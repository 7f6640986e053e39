"""The form for a new job leaves nothing to guess."""

import re

from tests.dashboard.pages import DATA, button, expect, fact, hold_posts, row, shown_job

CHECKPOINT = DATA / "z2-plain-dp3/checkpoint"


def test_fields_follow_the_schemas_annotations(page, daemon):
    page.goto("/new?kind=scripted")
    shape, side = page.get_by_label("Shape"), page.get_by_label("Side")
    page.get_by_text("More options").click()
    expect(page.locator(".choices dd")).to_have_text(["For rolling.", "For stacking."])
    expect(side).to_be_hidden()
    shape.select_option("square")
    expect(page.locator(".required label")).to_have_text(["Destination", "Side"])
    side.fill("3")
    expect(page.locator("pre")).to_contain_text('"side": 3')
    shape.select_option("round")
    page.get_by_label("Destination").fill("shaped")
    button(page, "Submit").click()
    assert shown_job(page, daemon).request["side"] is None


def test_each_format_says_what_it_is_for_and_brings_its_own_fields(page):
    page.goto("/new?kind=convert")
    formats, ranks = page.get_by_label("Format"), page.get_by_label("DP", exact=True)
    expect(fact(page.locator(".choices"), "dcp")).to_contain_text("FSDP")
    assert page.locator(".choices dd").count() == formats.locator("option").count()
    expect(ranks).to_be_hidden()
    formats.select_option("zero")
    expect(ranks).to_be_visible()
    expect(ranks).to_have_attribute("required", "")


def test_what_was_typed_outlasts_a_reload_but_no_new_visit(page):
    page.goto("/new")
    page.get_by_role("radio", name="preprocess").check()
    page.get_by_label("Source").fill("a.jsonl\nb.jsonl")
    page.get_by_label("Shuffle").check()
    page.get_by_text("More options").click()
    page.get_by_label("Seed").fill("7")
    command = page.locator("pre").text_content()
    page.reload()
    expect(page.get_by_label("Seed")).to_be_visible()
    assert page.locator("pre").text_content() == command
    page.get_by_role("link", name="New job").click()
    expect(page).to_have_url(re.compile("/new$"))
    page.get_by_role("radio", name="preprocess").check()
    expect(page.get_by_label("Source")).to_have_value("")


def test_an_error_goes_when_the_field_that_it_speaks_of_changes(page):
    page.goto("/new?kind=preprocess")
    page.get_by_label("Source").fill("a.jsonl")
    page.get_by_label("Destination").fill("a")
    button(page, "Submit").click()
    fault = page.locator("#field-tokenizer-fault")
    expect(fault).to_contain_text(re.compile("give either “Tokenizer” .* “Vocab file”"))
    page.get_by_label("Destination").fill("b")
    expect(fault).to_be_visible()
    page.get_by_text("More options").click()
    page.get_by_label("Vocab file").fill("vocab.txt")
    expect(page.locator("form :is(.fault, .error):visible")).to_have_count(0)


def test_a_lost_answer_is_said_in_view_and_leads_to_no_second_job(page, daemon):
    next_post = hold_posts(page, "**/v1/jobs")
    page.set_viewport_size({"width": 800, "height": 300})
    page.goto("/new?kind=verify")
    page.get_by_text("More options").click()
    page.get_by_label("Source").fill("once")
    page.keyboard.press("Enter")
    expect(button(page, "Submitting…")).to_be_disabled()
    (post := next_post()).fetch()
    post.abort("timedout")
    expect(page.get_by_text("may or may not be queued")).to_be_in_viewport()
    page.reload()
    button(page, "Submit").click()
    next_post().continue_()
    job = shown_job(page, daemon)
    assert [each.id for each in daemon.client.list(source="once")] == [job.id]


def test_a_dry_run_marks_a_mistyped_source_and_then_shows_the_plan(page, daemon):
    page.goto("/new")
    source, plan = page.get_by_label("Source"), page.get_by_role("region", name="Dry run")
    source.fill(f"{CHECKPOINT}-typo")
    page.get_by_label("Destination").fill("planned/weights")
    page.get_by_label("Format").select_option("safetensors")
    button(page, "Dry run").click()
    expect(source).to_have_accessible_description(re.compile("checkpoint-typo does not exist"))
    expect(source).to_be_focused()
    source.fill(str(CHECKPOINT))
    button(page, "Dry run").click()
    expect(fact(plan, "Would write")).to_contain_text("planned/weights/model.safetensors")
    expect(fact(plan, "Would remove")).to_have_text("nothing")
    assert not (daemon.folder / "planned").exists()
    (rehearsal,) = daemon.client.list(limit=1)
    page.get_by_label("Overwrite").check()
    expect(plan).to_have_count(0)  # it is no longer the plan of what the form says
    button(page, "Submit").click()
    shown_job(page, daemon)
    assert (daemon.folder / "planned/weights/model.safetensors").exists()
    page.goto("/")
    expect(row(page, rehearsal)).to_contain_text("dry run")
