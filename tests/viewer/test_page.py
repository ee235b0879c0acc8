"""The page in a browser: its weights against eager attention's, and its controls."""

import pytest
import torch
import transformers
from PIL import Image

import attnhead_ext as ah
import models
from browsing import assert_shows, click, head, settled, shown
from commands import MARKUP, run, saved, saved_vision

TEXT = " ".join(f"w{n * n % 31}" + "\n" * (n % 50 == 49) for n in range(400))


def eager(folder, kind, text):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    return models.small(kind)(ids, output_attentions=True)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bert"])
def test_rows_columns_cells_and_pairs_are_eager_attentions(page, serve, tmp_path, kind):
    page.goto(serve(folder := saved(tmp_path, kind), TEXT))
    patterns = torch.stack(eager(folder, kind, TEXT).attentions)[:, 0]
    click(page, head("1.4"))
    click(page, "#token-0-333")
    assert_shows(shown(page), patterns[1, 4, 333])
    page.select_option("#direction", "to")
    assert_shows(shown(page), patterns[1, 4, :, 333])

    page.select_option("#direction", "from")
    click(page, "#token-0-331", modifiers=["Shift"])
    best = divmod(int(patterns[:, :, 333, 331].argmax()), 6)
    first = page.locator("#ranking option").first.text_content()
    assert first.startswith(f"No. 1: head {best[0]}.{best[1]}, ")
    assert float(first.split()[-1]) == pytest.approx(patterns[best][333, 331].item(), rel=0.05)

    for _ in range(7):
        click(page, "#closer")
    query, key, size = map(int, page.url.partition("zoom=")[2].partition("&")[0].split("-"))
    width = page.locator("#cells").bounding_box()["width"]
    page.hover("#cells", position={"x": 64 + (width - 64) / 8, "y": width - 9})
    assert size == 4
    assert float(page.text_content("#extent").split()[-1]) == pytest.approx(
        patterns[1, 4, query + 3, key].item(), abs=6e-4
    )


def test_a_file_has_the_whole_text_and_each_rows_largest_weights(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    folder = saved(tmp_path / "in", "bert")
    assert not run("scan", folder, "--text", TEXT, "-o", tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    click(page, head("2.1"))
    click(page, "#token-0-390")
    row, found = eager(folder, "bert", TEXT).attentions[2][0, 1, 390], shown(page)
    assert_shows(found[found > 0], row[found > 0], 0.01)
    assert found.count_nonzero() >= 8
    assert row[found == 0].max() <= row[found > 0].min() + 1e-6
    rest = float(page.text_content("#reading").split()[-1].rstrip("."))
    assert rest == pytest.approx(row[found == 0].sum().item(), abs=0.01)
    assert page.is_hidden("#edit")
    assert page.is_hidden("#switch")
    assert [x for x in requests if not x.startswith(("file:", "data:"))] == []


@pytest.mark.parametrize("name", [models.GPT2, models.DISTILBERT, models.T5])
def test_the_text_is_shown_as_typed_and_stays_text(page, tmp_path, name):
    text = f"It\u2019s \u201chere\u201d 😀 你好\n\n  {' '.join(MARKUP)} /* data */ " + "Fog. " * 60
    model = models.pretrained(name)
    view = ah.attach(model).view(
        text, models.tokenizer(name), target="Nebel" if name == models.T5 else None
    )
    page.set_content(view._repr_html_())  # as in a notebook
    box = page.frame_locator("iframe").locator(".text").first
    box.wait_for()
    assert "".join(box.locator("span:not(.added)").all_text_contents()) == text
    assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    tops = box.locator("span").evaluate_all("all => all.map(span => span.offsetTop)")
    assert len(set(tops)) > 4


def test_a_choice_survives_the_pointer_another_head_and_a_reload(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "gpt2"), TEXT))
    click(page, "#token-0-380")
    page.hover("#token-0-371")
    click(page, head("2.5"))
    click(page, "#closer")
    page.select_option("#rank", "entropy")
    parts = ("#head", "#reading", "#extent", "#meaning")
    before = [settled(page).text_content(x) for x in parts]
    assert "(380) looks at" in before[1]
    page.reload()
    assert [settled(page).text_content(x) for x in parts] == before


def test_the_keyboard_reaches_everything_in_a_few_keys(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "gpt2"), TEXT) + "#head=0.0&word=0-5")
    stops = []
    for _ in range(20):
        settled(page).keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id || document.activeElement.className"))
    assert {"text", "map", "cells", "rank", "direction", "switch", "edit"} <= {*stops}
    for selector, keys in (
        (".text", "ArrowRight m ArrowRight"),
        ("#map", "ArrowDown ArrowRight"),
        ("#cells", "+"),
    ):
        for key in keys.split():
            page.press(selector, key)
    assert page.url.partition("#")[2].startswith(
        "head=1.1&word=0-7&marked=0-6&direction=from&rank=two+words&zoom="
    )
    page.press(".text", "ArrowDown")
    chosen, start = (
        page.locator(x).bounding_box() for x in ('.text [aria-selected="true"]', "#token-0-7")
    )
    assert 20 < chosen["y"] - start["y"] < 35


@pytest.mark.parametrize("size", [(390, 700), (1280, 650)])
def test_the_result_is_in_sight_at_any_size_and_in_high_contrast(page, serve, tmp_path, size):
    ah.attach(model := models.small("gpt2", num_hidden_layers=12)).prune("0.1")
    model.save_pretrained(folder := saved(tmp_path / "my model", "gpt2"))
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.emulate_media(forced_colors="active")
    page.goto(serve(folder, TEXT))
    click(page, head("11.3"))
    assert page.evaluate(
        "[document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    ) == list(size)
    for selector in ("#reading", '.text [aria-selected="true"]', head("11.3")):
        box = page.locator(selector).bounding_box()
        assert 0 <= box["y"] < box["y"] + box["height"] <= size[1]
    colours = page.locator("#map [role=option]").evaluate_all(
        "all => all.map(x => getComputedStyle(x).backgroundColor)"
    )
    assert len(set(colours)) > 10
    assert page.title() == "The heads of my model"
    assert str(tmp_path) not in page.content()
    assert page.get_attribute("#map .gone", "title") == "0.1 was pruned"
    assert "pruned" in page.text_content("#legend")


def test_editing_and_switching_off_change_the_predictions(page, serve, tmp_path):
    def first_row():
        cells = settled(page).locator("#answers tr:has(td)").first.locator("td").all_text_contents()
        return [float(x.rstrip("%")) / 100 for x in cells[1:]]

    page.goto(serve(folder := saved(tmp_path, "gpt2", n_positions=50), "w1 w2") + "#head=0.3")
    click(page, "#switch")
    click(page, "#edit")
    page.fill("textarea", "w5 " * 50)
    click(page, "#read")
    assert "has 51 tokens, and the model takes 50" in page.text_content("#refusal")
    page.fill("textarea", "w5 w6 w7")
    click(page, "#read")

    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        "w5 w6 w7", return_tensors="pt"
    ).input_ids
    model = models.small("gpt2", n_positions=50)
    usual = model(ids).logits[0, -1].softmax(0)
    with ah.attach(model).ablate("0.3"):
        now = model(ids).logits[0, -1].softmax(0)
    assert first_row() == pytest.approx([now.max().item(), usual[now.argmax()].item()], abs=6e-4)
    page.reload()
    assert settled(page).text_content(head("0.3")) == "\u00d7"
    click(page, "#restore")
    assert first_row() == pytest.approx([usual.max().item()], abs=6e-4)


def test_an_encoder_decoder_shows_both_texts(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "t5"), "w1 w2 w3 w4", target="w5 w6"))
    source, target = torch.tensor([[1, 9, 10, 11, 12]]), torch.tensor([[0, 1, 13, 14]])
    outputs = models.small("t5")(source, decoder_input_ids=target, output_attentions=True)
    click(page, head("6.2"))
    click(page, "#token-1-2")
    assert_shows(shown(page, 0), outputs.cross_attentions[1][0, 2, 2])
    click(page, "#token-0-3")
    assert_shows(shown(page, 1), outputs.cross_attentions[1][0, 2, :, 3])
    click(page, head("5.2"))
    assert_shows(shown(page, 1), outputs.decoder_attentions[1][0, 2, 3])


def test_an_image(page, serve, tmp_path):
    folder, image = saved_vision(tmp_path)
    page.goto(serve(folder, image=image))
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(
        Image.open(image), return_tensors="pt"
    )
    click(page, head("1.1"))
    click(page, "#token-0-7")
    assert_shows(
        shown(page), models.small("vit")(**pixels, output_attentions=True).attentions[1][0, 1, 7]
    )
    assert "patch 1, 2" in page.text_content("#reading")
