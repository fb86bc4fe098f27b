"""The playground, in a real browser: generating, comparing, errors and code snippets."""

# ruff: noqa: F811  The fixtures are imported.

import base64
import json
import re

from playwright.sync_api import expect

from testing.server import API_KEY, wait_until
from tests.support.playground import (  # noqa: F401
    FINISHED_IMAGES,
    browser,
    click_button,
    click_generate,
    fill_fields,
    generate_through_api,
    get_base64_files,
    page,
    run_snippet,
    unauthenticated_page,
)


def count_disconnects(server):
    """Return the number of 1000-step requests that their client has aborted."""
    records = server.get_log_records()
    return sum(record.get("error") == "client_left" and record.get("steps") == 1000 for record in records)


def select_axes(page, row_field, column_field):
    page.get_by_label("Compare").check()
    page.select_option("[name=rowField]", row_field)
    page.select_option("[name=columnField]", column_field)


def start_comparison(page, row_values, column_values):
    page.get_by_label("Row values").fill(row_values)
    page.get_by_label("Column values").fill(column_values)
    click_button(page, "Run comparison")


def test_prompts_for_api_key_until_it_is_accepted(unauthenticated_page, multi_model_server):
    unauthenticated_page.expected_statuses.append(401)
    unauthenticated_page.goto(multi_model_server.url)
    for key, expected_text in [("wrong", "That key was not accepted."), (API_KEY, "tiny · cpu")]:
        unauthenticated_page.get_by_label("API key", exact=True).fill(key)
        unauthenticated_page.keyboard.press("Enter")
        expect(unauthenticated_page.get_by_text(expected_text)).to_be_visible()
    assert click_generate(unauthenticated_page)


def test_images_match_api_and_are_rendered_pixelated(page, multi_model_server):
    fill_fields(page, seed=2**60 + 1, n=2, sampler="ddim", eta=0.5)
    assert click_generate(page, 2) == generate_through_api(multi_model_server, seed=2**60 + 1, n=2, eta=0.5)
    expect(page.locator(FINISHED_IMAGES).first).to_have_css("image-rendering", "pixelated")
    page.get_by_role("button", name=f"seed {2**60 + 2}").click()
    with page.expect_download() as download:
        page.get_by_text("Download").click()
    assert download.value.suggested_filename == f"{2**60 + 2}.png"


def test_only_applicable_controls_are_visible_and_plot_updates(page):
    def get_visible_fields():
        return {
            name for name in ("prompt", "class_label", "eta", "s_churn", "rho") if page.is_visible(f"#field-{name}")
        }

    assert get_visible_fields() == set()
    fill_fields(page, model="pets", sampler="ddim", schedule="karras", steps=7)
    assert get_visible_fields() == {"class_label", "eta", "rho"}
    expect(page.locator("#sigma-plot circle")).to_have_count(7)
    curve = page.locator("#sigma-plot polyline")
    initial_points = curve.get_attribute("points")
    page.get_by_label("ρ, slider").press("ArrowRight")
    expect(curve).not_to_have_attribute("points", initial_points)
    expect(page.locator("#field-rho")).to_have_value("7.5")


def test_previews_are_shown_and_cancel_aborts_request(page, multi_model_server):
    initial_count = count_disconnects(multi_model_server)
    fill_fields(page, steps=1000, n=64, width=16, height=16)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".tile.pending img[src]").first).to_be_visible()
    expect(page.locator(".tile").first).to_contain_text(re.compile(r"Step \d+ of 1000"))
    click_button(page, "Cancel")
    expect(page.locator("#status")).to_have_text("Cancelled")
    expect(page.locator(".tile.pending")).to_have_count(0)
    wait_until(lambda: count_disconnects(multi_model_server) > initial_count)


def test_comparison_uses_one_seed_for_every_cell(page, multi_model_server):
    fill_fields(page, seed=4, sampler="heun", s_churn=2)  # The η axis overrides these fields.
    page.get_by_label("Compare").check()
    page.get_by_label("Column values").fill("3, 6")
    click_button(page, "Run comparison")
    expect(page.locator("#status")).to_have_text("Compared at seed 4")
    expected = [
        generate_through_api(multi_model_server, seed=4, eta=eta, steps=steps)[0]
        for eta in (0, 0.5, 1)
        for steps in (3, 6)
    ]
    assert get_base64_files(page.locator("td img")) == expected


def test_error_is_shown_beside_its_field(page):
    page.expected_statuses.append(422)
    fill_fields(page, width=7)
    click_button(page, "Generate")
    expect(page.locator("#field-width")).to_have_accessible_description(re.compile("The nearest are 6 and 8"))
    fill_fields(page, width=8)
    expect(page.locator("#error-width")).to_be_hidden()
    assert click_generate(page)


def test_html_in_prompt_is_escaped_and_snippets_run(page, multi_model_server, tmp_path):
    prompt = "<img src=x onerror=alert(1)> it's $HOME 100% \\ `id`"
    fill_fields(page, model="text", prompt=prompt, seed=9)
    (file,) = click_generate(page)
    page.locator(".tile button").click()
    expect(page.locator("#viewer dl")).to_contain_text(prompt)
    expect(page.locator("img[src=x]")).to_have_count(0)
    page.keyboard.press("Escape")
    click_button(page, "Code")
    for language, name in [("curl", "image.png"), ("Python", "9.png")]:
        run_snippet(page, language, tmp_path)
        assert (tmp_path / name).read_bytes() == base64.b64decode(file)
    multi_model_server.wait_for_log(multi_model_server.client.get("/models").headers["x-request-id"])
    assert json.dumps(prompt)[1:-1] not in multi_model_server.log


def test_layout_fits_phone_viewport_and_follows_color_scheme(page):
    page.set_viewport_size({"width": 340, "height": 700})
    click_generate(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    expect(page.locator(FINISHED_IMAGES)).to_be_in_viewport()
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_page_works_behind_path_prefix_and_skips_sse_comments(page, multi_model_server):
    def proxy_request(route):
        assert route.request.url.startswith(f"{multi_model_server.url}/sd/")
        response = route.fetch(url=route.request.url.replace("/sd/", "/", 1))
        is_stream = route.request.url.endswith("/generate")
        body = response.body().replace(b"event:", b": ping\n\nevent:") if is_stream else response.body()
        route.fulfill(response=response, body=body)

    page.route("**/*", proxy_request)
    page.goto(f"{multi_model_server.url}/sd/")
    fill_fields(page, seed=3)
    assert click_generate(page) == generate_through_api(multi_model_server, seed=3)
    click_button(page, "Code")
    expect(page.locator("#curl")).to_have_value(re.compile("/sd/generate"))
    page.unroute_all(behavior="ignoreErrors")


def test_snippets_have_the_drawn_seed_and_copy_gives_feedback(page, tmp_path):
    (file,) = click_generate(page)
    click_button(page, "Code")
    run_snippet(page, "curl", tmp_path)
    assert (tmp_path / "image.png").read_bytes() == base64.b64decode(file)
    page.evaluate("window.setTimeout = () => {}")  # Otherwise a timer removes the feedback.
    click_button(page, "Copy Python")
    expect(page.locator("[data-copies=python]")).to_contain_text("Copied")


def test_typed_values_survive_model_switch_and_reload(page):
    values = {"model": "text", "prompt": "a cat", "negative_prompt": "dog", "guidance": "3", "seed": "5", "steps": "2"}
    fill_fields(page, **values)
    select_axes(page, "guidance", "steps")
    page.get_by_label("Row values").fill("2, 4")
    fill_fields(page, model="pets")
    expect(page.locator("#field-seed")).to_have_value("5")
    expect(page.locator("#field-steps")).to_have_value("")  # Each model has its own sampling settings.
    page.reload()
    fill_fields(page, model="text")
    assert {name: page.input_value(f"#field-{name}") for name in values} == values
    expect(page.get_by_label("Row values")).to_have_value("2, 4")


def test_gallery_survives_api_reference_and_leaving_needs_confirmation(page):
    click_generate(page)
    page.context.route("**/docs", lambda route: route.fulfill(body="The API reference"))
    with page.expect_popup():
        page.get_by_text("API reference").click()
    with page.expect_event("dialog") as dialog:
        page.evaluate("setTimeout(() => location.reload())")
    dialog.value.dismiss()
    expect(page.locator(FINISHED_IMAGES)).to_have_count(1)


def test_comparison_status_counts_failed_cells(page):
    page.expected_statuses.append(422)
    fill_fields(page, seed=4)
    select_axes(page, "eta", "steps")
    start_comparison(page, "0, 2", "1")
    expect(page.locator("#status")).to_have_text("1 of 2 images failed at seed 4")
    start_comparison(page, "2, 3", "1")
    expect(page.locator("#error")).to_have_text("The comparison failed. η is 2, but must be at most 1.")
    expect(page.locator("#status")).to_be_empty()


def test_comparison_omits_negative_prompt_where_guidance_disables_cfg(page, multi_model_server):
    page.expected_statuses.append(422)
    fields = {"model": "text", "seed": 4, "steps": 1}
    fill_fields(page, **fields, negative_prompt="dog")
    select_axes(page, "guidance", "steps")
    start_comparison(page, "1, 3", "1")
    expect(page.locator("#status")).to_have_text("Compared at seed 4")
    assert get_base64_files(page.locator("td img")) == [
        *generate_through_api(multi_model_server, **fields, guidance=1),
        *generate_through_api(multi_model_server, **fields, guidance=3, negative_prompt="dog"),
    ]


def test_every_suggested_comparison_is_valid(page, multi_model_server):
    # Record each cell's request instead of running it. /resolve then validates it.
    page.evaluate("""() => {
        const originalFetch = fetch;
        window.bodies = [];
        window.fetch = async (path, options) =>
            path === "generate" ? bodies.push(options.body) && new Response("") : originalFetch(path, options);
    }""")
    fill_fields(page, seed=1, sampler="heun", s_churn=2, schedule="cosine", shift=2)
    pair_count = page.evaluate("""async () => {
        const axes = document.querySelector("#axes");
        function* selectEachOption(select) {
            for (const { value } of [...select.options]) {
                select.value = value;
                yield select.dispatchEvent(new Event("change"));
            }
        }
        let pairCount = 0;
        for (const row of selectEachOption(axes.rowField))
            for (const column of selectEachOption(axes.columnField)) {
                axes.requestSubmit();
                while (!document.querySelector("#cancel").disabled) await new Promise((next) => setTimeout(next));
                pairCount++;
            }
        return pairCount;
    }""")
    assert pair_count >= 30
    requests = {json.dumps(json.loads(body), sort_keys=True) for body in page.evaluate("bodies")}
    responses = [multi_model_server.client.post("/resolve", json=json.loads(request)) for request in requests]
    assert len(responses) > pair_count
    assert {response.text for response in responses if response.is_error} == set()


def test_new_comparison_cancels_the_running_one(page, multi_model_server):
    initial_count = count_disconnects(multi_model_server)
    fill_fields(page, seed=4)
    select_axes(page, "eta", "steps")
    start_comparison(page, ", ".join(["0"] * 64), "1000")
    expect(page.locator("td img[src]").first).to_be_visible()
    start_comparison(page, "0", "1")
    expect(page.locator("#cancel")).to_be_disabled()
    expect(page.locator("#status")).to_have_text("Compared at seed 4")
    wait_until(lambda: count_disconnects(multi_model_server) > initial_count, timeout=60)


def test_double_click_and_held_shortcut_generate_once(page):
    requests = []
    page.on("request", lambda request: request.url.endswith("/generate") and requests.append(request))
    page.locator("#generate").dblclick()
    expect(page.locator("#cancel")).to_be_disabled()
    assert len(requests) == 1
    for key in ["Control", "Enter", "Enter", "Enter"]:  # A second keydown is a repeat.
        page.keyboard.down(key)
        expect(page.locator("#cancel")).to_be_disabled()
    assert len(requests) == 2


def test_longest_seed_is_not_cut_off(page):
    seed = 2**63 - 1
    fill_fields(page, model="text", prompt="a cat " * 5, seed=seed, steps=1)
    click_generate(page)
    expect(page.locator(".tile figcaption")).to_contain_text(f"seed {seed}")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        for selector in (".tile figcaption", "#field-seed"):
            assert page.locator(selector).evaluate("element => element.scrollWidth <= element.clientWidth")


def test_errors_use_the_labels_of_the_page(page):
    page.expected_statuses.extend([422, 429])
    fill_fields(page, model="text", negative_prompt="dog")
    for name, value, expected in [
        ("seed", "abc", "Seed must be a whole number."),
        ("n", "0", "Images is 0, but must be at least 1."),
        ("steps", "5000", "Steps 5000 exceeds the limit of 1000."),
    ]:
        fill_fields(page, **{name: value})
        expect(page.locator(f"#error-{name}")).to_have_text(expected)
        fill_fields(page, **{name: ""})
    fill_fields(page, guidance=1)
    expect(page.locator("#error-negative_prompt")).to_contain_text("Negative prompt has no effect at Guidance 1.")
    error = {"message": "The queue is full: max_queue=70.", "code": "queue_full", "param": None}
    page.route("**/generate", lambda route: route.fulfill(status=429, json={"error": error}))
    click_button(page, "Generate")
    expect(page.locator("#error")).to_have_text("The server is busy. Try again in a moment.")


def test_preview_and_comparison_retry_when_the_server_is_busy(page):
    page.expected_statuses.append(429)
    select_axes(page, "eta", "steps")
    fill_fields(page, seed=4, width=10)
    expect(page.locator("#output")).to_have_text("Output: 1 image, 10×8")
    for path in ("resolve", "generate"):
        page.route(f"**/{path}", lambda route: route.fulfill(status=429), times=1)
    fill_fields(page, width=12)
    start_comparison(page, "0", "1")
    expect(page.locator("#output")).to_have_text("Output: 1 image, 12×8")
    expect(page.locator("#status")).to_have_text("Compared at seed 4")
