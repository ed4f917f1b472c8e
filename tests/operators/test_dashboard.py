"""The dashboard, in Chromium."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from kvrouter_loadtest.workloads.workload import WORD_IDS
from tests.support.answers import request_and_answer
from tests.support.stage import CHAT

expect.set_options(timeout=20_000)


@pytest.fixture
async def page(stage):
    playwright = await stage.stack.enter_async_context(async_playwright())
    browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
    stage.stack.push_async_callback(browser.close)
    return await browser.new_page()


async def test_it_shows_live_traffic_and_explains_a_request(serve, fleet, split, page):
    router, problems, urls = await serve([], *split, "--slo-ttft-ms", 60_000), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(router.operator_url)
    await expect(page.locator("#workers td:nth-child(2)")).to_have_text(["prefill", "decode"])
    for _ in range(2):
        reply = await router.post(CHAT, json=request_and_answer(list(WORD_IDS[:640]), 20, stream=True)[0])
    tile = page.locator("#tiles section")
    await expect(tile.filter(has_text="Within the SLO")).to_contain_text("100%")
    await expect(tile.filter(has_text="Cache hit rate")).to_contain_text("50% predicted 50%")
    for title in ("TTFT", "ITL"):
        await expect(tile.filter(has_text=title)).to_contain_text("s p99")
    await expect(page.locator("#flows td").first).to_have_text(" → ".join(url[7:] for url in fleet.urls))
    await page.get_by_role("button", name=reply.headers["x-request-id"][:8]).click()
    await expect(page.locator("#candidates .chosen td:nth-child(2)")).to_have_text(["640", "640"])
    await page.get_by_role("textbox").fill('{"messages": [{"role": "user", "content": "Hi"}]}')
    await page.get_by_role("button", name="Explain").click()
    await expect(page.locator("#verdict")).to_contain_text("A dry run")
    assert problems == [] and all(url.startswith(router.operator_url) for url in urls)
    await router.kill()
    await expect(page.locator("#state")).to_have_text("The router does not answer")


async def test_it_asks_for_the_admin_key_and_shows_text_as_text(stage, serve, page):
    worker = await stage.worker()
    router = await serve(
        [], "--admin-key", "k", config=f"workers: [{{url: '{worker.url}', node: '<i>n</i>'}}]"
    )
    await router.complete([1])
    await page.goto(router.operator_url)
    await expect(page.locator("#state")).to_contain_text("Give --admin-key")
    await expect(page.locator("#workers")).to_be_empty()
    await page.get_by_label("Admin key").fill("k")
    await expect(page.locator("#workers")).to_contain_text("<i>n</i>")
    await expect(page.locator("#requests")).to_contain_text("200")
