"""Texts, pictures and clicks that are not the usual ones."""

import numpy
import pytest
import transformers
from PIL import Image

import attnhead_ext as ah
import models
from attnhead_ext.viewer import documents
from attnhead_ext.viewer._placing import readable
from browsing import click, head, settled
from commands import saved, saved_vision

TEXT = " ".join(f"w{n * n % 31}" for n in range(400))


def show(page, tmp_path, name, text, tokenizer=None):
    tokenizer = tokenizer or models.tokenizer(name)
    model = models.small("gpt2" if name == models.GPT2 else "t5")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ah.attach(model).view(text, tokenizer).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    return settled(page)


def test_each_line_is_laid_out_as_typed(page, tmp_path):
    lines = ["Fog at dawn.", "مرحبا بكم في البيت", "שלום עולם, 12!", "👨\u200d👩\u200d👧 home"]
    box = show(page, tmp_path, models.GPT2, "\n".join(lines)).locator(".text")
    places_of_characters = """box => {
        const [walker, found] = [document.createTreeWalker(box, NodeFilter.SHOW_TEXT), []];
        const segments = () => new Intl.Segmenter().segment(walker.currentNode.data);
        while (walker.nextNode()) for (const { index, segment } of segments()) {
            const range = new Range();
            range.setStart(walker.currentNode, index);
            range.setEnd(walker.currentNode, index + segment.length);
            if (/[\\p{L}\\d!]/u.test(segment)) found.push(range.getBoundingClientRect().left);
        }
        return found;
    }"""
    found = box.evaluate(places_of_characters)
    box.evaluate(
        "(box, lines) => box.replaceChildren(...lines.map(textContent =>"
        " Object.assign(document.createElement('div'), { textContent, dir: 'auto' })))",
        lines,
    )
    assert found == pytest.approx(box.evaluate(places_of_characters), abs=1.5)


def test_tokens_with_no_text_of_their_own(page, tmp_path):
    tokenizer = models.tokenizer(models.T5)
    show(page, tmp_path, models.T5, text := "Take a 你 home\n", tokenizer)
    tokens = tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)
    click(page, head("0.0"))
    for token, reading in (("▁", "“▁” ("), ("a", "“a” ("), ("<unk>", "“<unk>” for “你” (")):
        click(page, f"#token-0-{tokens.index(token)}")
        assert page.text_content("#reading").startswith(reading)
    assert "The model wrote" in page.text_content("#written")
    assert (
        show(page, tmp_path, models.GPT2, "Go home\n").text_content("#reading").startswith("“home”")
    )


def test_a_pair_of_sentences_has_its_types():
    tokenizer = models.tokenizer(models.BERT)
    reader = documents.Reader(ah.attach(models.small("bert"))._attached, tokenizer)
    expected = tokenizer("It rains.", "Stay in.")
    for document in (
        reader.document("It rains.", "Stay in."),
        reader.document("It rains. [SEP] Stay in."),
    ):
        assert {x: y[0].tolist() for x, y in document.inputs.items()} == {
            x: expected[x] for x in ("input_ids", "token_type_ids")
        }
        assert "".join(document.sides[0].labels) == "[CLS]It rains.[SEP]Stay in.[SEP]"


def test_a_target_is_tokenized_as_one(tmp_path):
    class Translating(transformers.PreTrainedTokenizerFast):
        def __call__(self, *texts, text_target=None, **options):
            return super().__call__(*texts or [text_target.replace("w1", "w2")], **options)

    reader = documents.Reader(
        ah.attach(models.small("t5"))._attached, Translating.from_pretrained(saved(tmp_path, "t5"))
    )
    inputs = reader.document("w1", "w1").inputs
    assert (inputs["input_ids"][0, -1], inputs["decoder_input_ids"][0, -1]) == (9, 10)


def test_two_words_in_either_order_and_weights_that_a_file_left_out(page, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved(tmp_path, "gpt2"))
    ah.attach(models.small("gpt2")).view(TEXT, tokenizer).save(tmp_path / "a.html")
    patterns = models.small("gpt2")(
        tokenizer(TEXT, return_tensors="pt").input_ids, output_attentions=True
    ).attentions
    rankings = []
    for word, marked in ((300, 120), (120, 300)):
        page.goto(
            f"{(tmp_path / 'a.html').as_uri()}#word=0-{word}&marked=0-{marked}&rank=two+words"
        )
        page.reload()
        rankings.append(settled(page).locator("#ranking option").all_text_contents())
    assert rankings[0] == rankings[1]
    bounds = {x.split()[3].strip(","): float(x.split()[-1]) for x in rankings[0] if "under" in x}
    assert len(bounds) > 9
    assert all(patterns[int(x[0])][0, int(x[2]), 300, 120] < most for x, most in bounds.items())


def test_clicks_that_cross_all_count(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "gpt2"), TEXT))
    settled(page).evaluate("""for (const name of ["0.1", "1.2", "2.3", "1.2"]) {
        document.getElementById(`head-${name}`).click();
        document.getElementById("switch").click();
    }""")
    assert "Switched off: 0.1, 2.3." in settled(page).text_content("#switched")


def test_an_older_tab_takes_the_newer_text(page, browser, serve, tmp_path):
    page.goto(address := serve(saved(tmp_path, "gpt2"), "w1 w2"))
    (newer := browser.new_page()).goto(address)
    click(newer, "#edit")
    newer.fill("textarea", "w7 w8 w9")
    click(newer, "#read")
    newer.close()
    click(page, "#switch")
    assert "changed elsewhere" in page.text_content("#status")
    assert page.text_content(".text") == "[CLS]w7 w8 w9"
    assert "Switched off" not in page.text_content("#switched")


def test_a_failed_request_leaves_no_old_numbers(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "gpt2"), "w1 w2") + "#head=0.0")
    settled(page).route("**/{row,cells}?*", lambda route: route.abort())
    click(page, head("1.1"))
    assert "Not shown" in page.text_content("#status")
    assert page.locator("[data-weight]").count() == 0
    assert page.text_content("#reading") == page.text_content("#extent") == ""


def test_cancel_keeps_the_text(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "gpt2"), "w1 w2"))
    click(page, "#edit")
    page.fill("textarea", "w7")
    page.evaluate("for (const id of ['read', 'cancel']) document.getElementById(id).click()")
    assert settled(page).text_content(".text") == "[CLS]w1 w2"
    page.reload()
    assert settled(page).text_content(".text") == "[CLS]w1 w2"


def test_the_address_after_a_long_drag_and_a_sideways_scroll(page, serve, tmp_path):
    page.goto(serve(saved(tmp_path, "gpt2"), TEXT) + "#head=9.9&zoom=300-300-40")
    assert "names head 9.9, which is not here" in settled(page).text_content("#status")
    box = page.locator("#cells").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 300, steps=300)
    page.mouse.up()
    page.mouse.wheel(60, 0)
    page.wait_for_function("() => /zoom=(\\d+)-(?!\\1)\\d+-40/.test(location.hash)")
    extent = settled(page).text_content("#extent")
    page.reload()
    assert settled(page).text_content("#extent") == extent


def test_every_control_can_be_reached_on_a_phone(page, serve, tmp_path):
    page.set_viewport_size({"width": 340, "height": 560})
    page.goto(serve(saved(tmp_path, "t5"), TEXT))
    for tab, controls in [
        ("heads", "scope direction switch edit rank mark ranking head-8.5 token-1-3"),
        ("pattern", "closer further whole cells"),
    ]:
        click(page, f"nav [data-tab={tab}]")
        for control in controls.split():
            page.hover(f'[id="{control}"]', timeout=5000)  # which fails if another covers it
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_weights_show_on_a_black_picture(page, serve, tmp_path):
    folder, file = saved_vision(tmp_path)
    Image.new("RGB", (16, 16)).save(file)
    page.goto(serve(folder, image=file))
    colours = (
        settled(page)
        .locator(".patches span")
        .evaluate_all("all => all.map(x => x.style.background)")
    )
    assert max(int(x.partition("(")[2].split(",")[0]) for x in colours) == 255
    assert len(set(colours)) > 8


def test_transparent_and_16_bit_pictures():
    assert readable(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    ramp = readable(Image.fromarray(numpy.array([[0, 16384, 65535]], "uint16")))
    assert [ramp.getpixel((x, 0))[0] for x in range(3)] == [0, 64, 255]
