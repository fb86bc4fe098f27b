"""Fixtures and actions for the playground's browser tests. A test module imports the fixtures by name."""

import base64
import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from testing.server import API_KEY

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

FINISHED_IMAGES = "#gallery .tile:not(.pending) img"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@contextlib.contextmanager
def open_page(browser, server):
    """Fails on a console error or a cross-origin request. A test lists the error statuses that it expects."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, viewport={"width": 1280, "height": 800}) as context:
        page, errors, urls = context.new_page(), [], []
        page.expected_statuses = []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert [
        text for text in errors if not any(f"status of {status}" in text for status in page.expected_statuses)
    ] == []
    assert [url for url in urls if not url.startswith((f"{server.url}/", "data:"))] == []


@pytest.fixture
def unauthenticated_page(browser, multi_model_server):
    with open_page(browser, multi_model_server) as page:
        yield page


@pytest.fixture
def page(unauthenticated_page, multi_model_server):
    unauthenticated_page.add_init_script(f"sessionStorage.setItem('sigmaserve-key', '{API_KEY}')")
    unauthenticated_page.goto(multi_model_server.url)
    expect(unauthenticated_page.locator("#sigma-plot circle")).to_have_count(12)
    return unauthenticated_page


def fill_fields(page, **fields):
    for name, value in fields.items():
        control = page.locator(f"#field-{name}")
        is_select = control.evaluate("control => control.tagName") == "SELECT"
        (control.select_option if is_select else control.fill)(str(value))


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def get_base64_files(images):
    return [image.get_attribute("src").partition(",")[2] for image in images.all()]


def click_generate(page, count=1):
    initial_count = page.locator(FINISHED_IMAGES).count()
    click_button(page, "Generate")
    expect(page.locator(FINISHED_IMAGES)).to_have_count(initial_count + count)
    return get_base64_files(page.locator(FINISHED_IMAGES))[:count]


def drop_file(page, content, name="image.png"):
    script = """([base64, name]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(base64), (char) => char.charCodeAt(0))], name));
        document.querySelector("main").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(script, [base64.b64encode(content).decode(), name])


def run_snippet(page, language, directory):
    """Copy a snippet from the open Code dialog, and run it in `directory`."""
    click_button(page, f"Copy {language}")
    code = page.evaluate("navigator.clipboard.readText()")
    assert API_KEY not in code
    command = [{"curl": "bash", "Python": sys.executable}[language], "-c", code]
    subprocess.run(command, cwd=directory, env=os.environ | {"SIGMASERVE_API_KEY": API_KEY}, check=True)


def generate_through_api(server, **fields):
    return [image["b64"] for image in server.generate(**fields).json()["images"]]
