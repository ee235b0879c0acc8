"""The page on what a model writes, about a text or a picture."""

import numpy
import pytest
import torch
import transformers
from PIL import Image

import attnhead_ext as ah
import models
import picture_models
from attnhead_ext.viewer import documents
from browsing import assert_shows, click, head, settled, shown
from commands import saved

each_source = pytest.mark.parametrize("is_file", [False, True])


def opened(page, serve, folder, is_file, text, image=None):
    if not is_file:
        if image is not None:
            image.save(folder / "a.png")
        return page.goto(serve(folder, text, image and folder / "a.png", generate=5))
    kind = transformers.AutoTokenizer if image is None else transformers.AutoProcessor
    view = ah.attach(ah.load(folder)).view(
        text, kind.from_pretrained(folder), image=image, generate=5
    )
    view.save(folder / "a.html")
    return page.goto((folder / "a.html").as_uri())


@each_source
def test_a_written_word_shows_what_chose_it(page, serve, tmp_path, is_file):
    text = " ".join(f"w{n * n % 31}" for n in range(40))
    opened(page, serve, folder := saved(tmp_path, "llama"), is_file, text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"max_new_tokens": 5, "output_attentions": True, "return_dict_in_generate": True}
    outputs = models.small("llama").generate(
        tokenizer(text, return_tensors="pt").input_ids, **options
    )
    words = [x.strip() for x in settled(page).locator(".written").all_text_contents()]
    assert words == tokenizer.convert_ids_to_tokens(outputs.sequences[0, 41:])
    assert "cut off after 5 tokens" in page.text_content("#written")
    click(page, head("1.4"))
    for step in (0, 3):
        click(page, f"#token-0-{41 + step}")
        rows = torch.stack([x[0, :, -1] for x in outputs.attentions[step]])
        rows = torch.nn.functional.pad(rows, (0, 5 - step))
        for scope, row in (
            ("head", rows[1, 4]),
            ("layer", rows[1].mean(0)),
            ("all", rows.mean((0, 1))),
        ):
            page.select_option("#scope", scope)
            assert_shows(shown(page), row, 3e-3 if is_file else 6e-4)
        assert "was chosen while looking at" in page.text_content("#reading")


def with_a_square(centre=None):
    """90 x 60 pixels. The square is small beside any token's box."""
    pixels = numpy.full((60, 90, 3), 100, "uint8")
    if centre is not None:
        x, y = round(90 * centre[0]), round(60 * centre[1])
        pixels[y - 1 : y + 1, x - 1 : x + 1] = 255
    return Image.fromarray(pixels)


@pytest.mark.parametrize("kind", picture_models.KINDS)
@pytest.mark.parametrize("centre", [(0.26, 0.13), (0.74, 0.38), (0.42, 0.87)])
@torch.no_grad()
def test_tokens_land_on_their_pixels(kind, centre):
    """With no mixing in the tower, a square changes most the tokens whose boxes have it."""
    heads, processor = (
        ah.attach(model := picture_models.model(kind)),
        picture_models.processor(kind),
    )
    marker, embedded = str(processor.image_token), []
    made = [
        documents.Reader(heads._attached, processor, with_a_square(x)).document(f"w9 {marker} w5")
        for x in (None, centre)
    ]
    model.get_decoder().register_forward_pre_hook(
        lambda _, __, options: embedded.append(options["inputs_embeds"][0]), with_kwargs=True
    )
    with heads.ablate([name for name in heads.names if name[0] in "012"]):
        for document in made:
            model(**document.inputs)
    change, boxes = (embedded[0] - embedded[1]).norm(dim=1), made[1].sides[0].boxes
    over = {at for at, (a, b, c, d) in boxes.items() if a <= centre[0] <= c and b <= centre[1] <= d}
    assert len(over) == (2 if kind == "smolvlm" else 1)
    assert over == set(change.topk(len(over)).indices.tolist())
    left = min(box[0] for box in boxes.values())
    assert left == pytest.approx(1 / 6 if kind == "llava" else 0, abs=0.04)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "CMYK", "I;16", "F"])
def test_any_mode_of_picture_even_in_inference_mode(mode):
    heads, processor = ah.attach(picture_models.model("llava")), picture_models.processor("llava")
    pixels = numpy.asarray(with_a_square((0.4, 0.4)))[..., 0] // 255 * 255
    plain = Image.fromarray(pixels)
    expected = documents.Reader(heads._attached, processor, plain.convert("RGB")).document("w5")
    with torch.inference_mode():
        found = documents.Reader(heads._attached, processor, plain.convert(mode)).document("w5")
    assert torch.equal(found.inputs["pixel_values"], expected.inputs["pixel_values"])
    assert found.sides[0].boxes == expected.sides[0].boxes


def test_tokens_that_mix_the_whole_picture_are_refused():
    heads = ah.attach(model := picture_models.model("llava"))
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, x: x + x.mean(1, True))
    with pytest.raises(NotImplementedError, match=r"cannot place .* share pixels"):
        heads.view("w5", picture_models.processor("llava"), image=with_a_square())


@each_source
def test_a_heat_map_and_a_region(page, serve, tmp_path, is_file):
    (model := picture_models.model("llava")).save_pretrained(tmp_path)
    (processor := picture_models.processor("llava")).save_pretrained(tmp_path)
    image = with_a_square((0.3, 0.3)).crop((0, 0, 60, 60))
    opened(page, serve, tmp_path, is_file, "w5 w6", image)
    inputs = processor(text="<image>\nw5 w6", images=[image], return_tensors="pt")
    rows = torch.stack(model(**inputs, output_attentions=True).attentions)[
        :, 0, :, -1, :16
    ].detach()
    click(page, "#token-0-18")
    click(page, head("4.2"))
    read_green = "(x, y) => heat.getContext('2d').getImageData(x, y, 1, 1).data[1]"
    greens = [
        page.evaluate(f"({read_green})({32 + 64 * x}, {32 + 64 * y})")
        for y in range(4)
        for x in range(4)
    ]
    assert_shows((torch.tensor(greens) - 40) / 200, rows[1, 2] / rows[1, 2].max(), 0.03)

    def assert_ranked_by(sums):
        first = settled(page).locator("#ranking option").first.text_content()
        layer, place = divmod(int(sums.argmax()), 4)
        assert first.startswith(f"No. 1: head {layer + 3}.{place}, ")
        assert float(first.split()[-1]) == pytest.approx(sums.max().item(), abs=0.01)

    assert_ranked_by(rows.sum(2))
    box = page.locator("#heat").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 4)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 9, box["y"] - 9)
    page.mouse.up()
    assert_ranked_by(rows[..., 2:4].sum(2))
    page.reload()
    assert_ranked_by(rows[..., 2:4].sum(2))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bert", {"generate": 2}, "writes no text"),
        ("gpt2", {"generate": 1024}, "1,026 tokens, and the model takes 1,024"),
        ("gpt2", {"generate": -1}, "generate"),
        ("t5", {"generate": 2, "target": "w1"}, "none to generate"),
        ("gpt2", {"image": with_a_square()}, "needs a vision-language model"),
    ],
)
def test_what_cannot_be_written(tmp_path, kind, options, message):
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved(tmp_path, kind))
    with pytest.raises(ValueError, match=message):
        ah.attach(models.small(kind)).view("w1", tokenizer, **options)
