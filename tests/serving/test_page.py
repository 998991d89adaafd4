"""The chat page in Chromium, at a phone's size, by keyboard."""

import pytest

from tests.browser import chromium
from tests.serving.servers import serving

playwright = pytest.importorskip("playwright.sync_api")


@pytest.fixture
def page():
    with chromium(viewport={"width": 340, "height": 640}) as opened:
        yield opened


def test_a_whole_conversation(parrot, page, tmp_path):
    expect, asked, faults = playwright.expect, [], []
    expect.set_options(timeout=60_000)
    page.on("request", asked.append)
    page.on("pageerror", faults.append)
    message, status, answers = (page.locator(x) for x in ("#message", "#status", ".assistant"))

    def say(text):
        expect(page.locator("#send")).to_have_text("Send")
        expect(message).to_be_focused()
        page.keyboard.type(text)
        page.keyboard.press("Enter")

    def choose(**values):
        for label, value in values.items():
            page.get_by_label(label.replace("_", " ")).fill(str(value))
        message.focus()

    browser = {"BROWSER": f"sh -c 'echo $0 > {tmp_path}/opened' %s"}
    with serving(parrot, command=("chat", "--web"), env=browser) as server:
        page.goto(server.url)
        expect(page.get_by_role("heading")).to_have_text("parrot")
        page.get_by_text("Settings").press("Enter")
        choose(Max_tokens=14, Temperature=0.5)
        say("<i>hi</i>")
        expect(status).to_contain_text("It reached the limit")
        expect(status).to_contain_text("14 tokens, ")
        assert page.locator("main p").all_text_contents() == ["<i>hi</i>", "<b>\x1b[2J" * 2]
        assert page.locator("main b, main i").count() == 0
        assert asked[-1].post_data_json["temperature"] == 0.5

        say("x" * 60)  # which fits only without the first exchange
        expect(status).to_contain_text("no longer fit")
        assert [len(each.post_data_json["messages"]) for each in asked[-2:]] == [3, 1]
        assert page.evaluate("document.documentElement.scrollWidth") == 340

        say("y" * 99)
        expect(status).to_contain_text("the limit is 96 tokens")
        expect(message).to_have_value("y" * 99)

        page.get_by_role("button", name="New chat").press("Enter")
        choose(Max_tokens=16_000)
        message.clear()
        say("go on")
        expect(answers).to_contain_text("<b>")
        page.keyboard.press("Escape")
        expect(status).to_have_text("Stopped.")
        assert server.wait_for(running=0)['tokens_total{kind="completion"}'] < 16_000
    say("anyone?")
    expect(status).to_have_text("The server cannot be reached.")
    assert (tmp_path / "opened").read_text() == server.url + "\n"
    assert not faults
    assert all(each.url.startswith((server.url, "data:")) for each in asked)
