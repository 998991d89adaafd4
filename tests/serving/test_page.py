"""The chat page in Chromium, at a phone's size, by keyboard."""

import string
from dataclasses import replace

import pytest

import nnjax
from nnjax.data import CharTokenizer
from tests.browser import chromium
from tests.helpers import LLAMA, random_params
from tests.serving.servers import serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with chromium(viewport={"width": 340, "height": 640}) as opened:
        faults = []
        opened.on("pageerror", faults.append)
        yield opened
        assert not faults


def say(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")


def choose(page, **values):
    for label, value in values.items():
        page.get_by_label(label.replace("_", " ")).fill(str(value))


def test_a_whole_conversation(parrot, page, tmp_path):
    asked, browser = [], {"BROWSER": f"sh -c 'echo $0 > {tmp_path}/opened' %s"}
    page.on("request", asked.append)
    message, status, texts, marks = map(page.locator, ("#message", "#status", ".text", ".mark"))

    def last_chat():
        return [each for each in asked if each.url.endswith("completions")][-1].post_data_json

    with serving(parrot, command=("chat", "--web"), env=browser) as server:
        page.goto(server.url)
        expect(page.get_by_role("heading")).to_have_text("parrot")
        expect(message).to_be_focused()
        page.get_by_text("Settings").press("Enter")
        choose(page, Max_tokens=14, Temperature=3)
        say(page, "<i>hi</i>")
        expect(status).to_have_text("Temperature must be a number from 0 to 2.")
        choose(page, Temperature=0.5)
        page.locator("#send").dblclick()
        expect(status).to_contain_text("14 tokens, ")
        expect(texts).to_have_text(["<i>hi</i>", "<b>\x1b[2J" * 2])
        assert page.locator("main b, main i").count() == 0
        assert last_chat()["temperature"] == 0.5

        say(page, "x" * 70)  # which fits only without the first exchange
        forgotten = "Forgotten: this no longer fits in the model's context."
        notes = [
            forgotten,
            f"Cut short: it reached Max tokens. {forgotten}",
            "",
            "Cut short: the model's context is full.",
        ]
        expect(marks).to_have_text(notes)
        page.reload()
        expect(marks).to_have_text(notes)
        expect(page.get_by_label("Temperature")).to_have_value("0.5")
        assert page.evaluate("document.documentElement.scrollWidth") == 340

        say(page, "y" * 99)
        expect(status).to_contain_text("too long for the model, which reads 96 tokens")
        expect(message).to_have_value("y" * 99)
        assert len(last_chat()["messages"]) == 3

        page.route(
            "**/chat/completions",
            lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>"),
            times=1,
        )
        say(page, "z")
        expect(status).to_contain_text("between this page and the server failed (status 502)")

        markdown = (
            "**a** [b](javascript:alert(1)) ![c](http://127.0.0.1:1/c) <script>\\n```\\n<d>\\n```"
        )
        events = f'data: {{"choices": [{{"delta": {{"content": "{markdown}"}}}}]}}\n\n'
        page.route("**/chat/completions", lambda route: route.fulfill(body=events), times=1)
        say(page, "z")
        expect(page.locator("main pre code")).to_have_text("<d>")
        expect(page.locator("main strong")).to_have_text("a")
        expect(marks.last).to_have_text("Interrupted before it was finished.")
        assert page.locator("main img, main script, main [href^=javascript]").count() == 0

        page.get_by_role("button", name="New chat").press("Enter")
        page.get_by_text("Settings").press("Enter")
        page.get_by_label("The model should").select_option("continue")
        choose(page, Max_tokens=16_000)
        say(page, "go on")
        expect(texts).to_contain_text("go on<b>")
        page.keyboard.press("Escape")
        expect(marks).to_have_text("Stopped before it was finished.")
        assert server.wait_for(running=0)['tokens_total{kind="completion"}'] < 16_000
    say(page, "anyone?")
    expect(status).to_have_text("The server cannot be reached.")
    assert (tmp_path / "opened").read_text() == server.url + "\n"
    assert all(each.url.startswith((server.url, "data:")) for each in asked)

    # Another model, which knows only lower case, comes up at the same address with a key.
    model = replace(LLAMA, vocab=27, depth=1, context=64)
    tokenizer = CharTokenizer(string.ascii_lowercase + " ")
    nnjax.save(tmp_path / "lower", model, random_params(model), tokenizer=tokenizer)
    with serving(tmp_path / "lower", "--slots=1", "--port", server.port, key="open-sesame"):
        page.get_by_label("The model should").select_option("auto")
        choose(page, Max_tokens=9)
        say(page, "the fox")
        for key, answer in (
            ("", "Enter the server's API key"),
            ("open", "That key is wrong"),
            ("open\u20acsesame", "a character that no key has"),
            (" open\u2013sesame ", "The key is right"),
        ):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(status).to_contain_text(answer)
        expect(page.get_by_role("heading")).to_have_text("lower")
        expect(page.locator("#about")).to_contain_text("not taught to chat, so it continues")
        say(page, "the fox")
        expect(status).to_contain_text("9 tokens, ")
        expect(texts.nth(1)).to_have_text("From here on, the model is lower.")
        say(page, "The fox")
        expect(status).to_contain_text("The character 'T' (U+0054) was not in the training text")
