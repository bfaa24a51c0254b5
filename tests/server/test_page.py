"""The chat page, in headless Chromium."""

import json
import shutil

import pytest
from clients import find_golden_case, get_stats, send_request, wait_until
from harness import serve

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium")
if not CHROMIUM:
    pytest.skip("needs chromium", allow_module_level=True)

CODE = find_golden_case(
    "Write a Python function for the maximum of a list of cookies", thinking=True
)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


def submit_message(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_response_shows_reasoning_code_speed_and_rounds(page, server):
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(server.url)
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("0")
    submit_message(page, CODE["messages"][0]["content"])
    expect(page.locator(".stats")).to_contain_text(f"{len(CODE['output_ids'])} tokens")
    expect(page.locator(".stats")).to_contain_text("TTFT")
    assert page.locator("pre").text_content() == CODE["text"].split("```python\n")[1][: -len("```")]
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_have_text("One loop over the cookies is enough.")

    def get_colours():
        script = "spans => spans.map(s => getComputedStyle(s).backgroundColor)"
        return set(page.locator("[data-round]").evaluate_all(script))

    assert len(get_colours()) == 1
    page.get_by_label("Colour by round").check()
    assert 3 < len(get_colours()) < len(CODE["output_ids"]) / 2

    submit_message(page, "Say hello in French.")
    expect(page.locator(".stats").nth(1)).to_contain_text("tokens")
    roles = [message["role"] for message in requests[-1].post_data_json["messages"]]
    assert roles == ["user", "assistant", "user"]
    assert all(request.url.startswith(server.url) for request in requests)


def test_model_text_is_not_interpreted_as_html(page, server):
    markup = "<img src=x><b>b</b><script>document.title = 'ran'</script>"
    text = f"{markup}\n**{markup}** `{markup}`\n```{markup}\n{markup}\n```"
    chunk = {"choices": [{"delta": {"content": text, "reasoning_content": markup}}]}
    chunk["usage"] = {"completion_tokens": 1}
    body = f"data: {json.dumps(chunk)}\n\ndata: {json.dumps({'error': {'message': markup}})}\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    page.goto(server.url)
    submit_message(page, markup)
    expect(page.get_by_role("alert")).to_have_text(markup)
    assert page.locator("main").text_content().count(markup) == 8
    assert page.locator("main img, main b, main script").count() == 0
    assert page.title() == "gallop"


def test_page_prompts_for_api_key_and_stop_cancels_request(page):
    with serve("--max-running-requests", 1, "--threads", 1) as server:
        page.goto(server.url)
        options = {"ignore_eos": True, "max_new_tokens": None, "n": 128}
        with send_request(server, "/generate", {"text": "Hi", "sampling_params": options}):
            wait_until(lambda: get_stats(server)["n_running"])
            submit_message(page, "Say hello in French. " * 100)
            wait_until(lambda: get_stats(server)["n_waiting_tokens"] > 500)
            page.get_by_role("button", name="Stop").click()
            expect(page.locator(".stats")).to_have_text("stopped")
            wait_until(lambda: "/v1/chat/completions 499" in server.read_log())
    with serve("--api-key", "key", "--served-model-name", "guarded") as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.get_by_label("API key").fill("key")
        submit_message(page, "Say hello in French.")
        expect(page.locator("#model")).to_have_text("guarded")
        expect(page.locator(".content")).to_contain_text("Bonjour")
