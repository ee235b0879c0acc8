"""Running the `attnhead` command on small models in folders."""

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

import models
from attnhead_ext import cli

MARKUP = ["</script><script>alert(1)</script>", "<!--", "$\\frac$", "{{data}}"]
WORDS = ["[PAD]", "[CLS]", "[UNK]", "[MASK]", *MARKUP, *(f"w{n}" for n in range(89))]
SENTENCES = [" ".join(f"w{(7 * n + 3 * i) % 89}" for i in range(3 + n % 9)) for n in range(40)]


def saved(folder, kind, **changes):
    words = Tokenizer(WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 1)])
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    models.small(kind, **changes).save_pretrained(folder)
    return folder


def saved_vision(folder):
    """With the file of an image."""
    models.small("vit").save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    Image.fromarray(torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy()).save(
        folder / "a.png"
    )
    return folder, folder / "a.png"


def run(*arguments):
    return cli.main(list(map(str, arguments)))
