"""A cache entry is used only by the code and the settings that made it."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.core.data.code_identity import code_identity
from tests.support.training import assert_identical, differ, run_command

FIXED = {"center_crop": True, "deterministic": True, "max_train_steps": 4}
OWN_READER = """
 prompts = ...
+from steadytrain.diffusion.text_encoders import TextEncoder
+def final_states(model, tokens):
+    return (model(tokens, output_hidden_states=True).hidden_states[-1 - options.noise_offset.is_integer()],)
+prompts.encoders = [TextEncoder(run, base, "text_encoder", final_states)]
"""
EDITS = {
    "a reader with the name of ours": OWN_READER,
    "a random reader": OWN_READER.replace("options.noise_offset.is_integer()", "random.randrange(3)"),
    "a subclass of the text encoder": """
         prompts = ...
        +class Shouting(type(prompts.encoders[0])):
        +    def _tokenize(self, texts):
        +        return super()._tokenize([text + "!" for text in texts])
        +prompts.encoders[0].__class__ = Shouting
        """,
    "a subclass of the codec": """
        -codec = ...
        +class Dimming(LatentCodec):
        +    def _moments(self, pixels, *rest):
        +        return super()._moments(pixels // 2, *rest)
        +codec = Dimming(run, base)
        """,
    "another decoder": """
         data = ...
        +decode = data.training._decode
        +data.training._decode = lambda *file: decode(*file).convert("L").convert("RGB")
        """,
    "a random decoder": """
         data = ...
        +decode = data.training._decode
        +data.training._decode = lambda *file: decode(*file).rotate(random.uniform(0, 90))
        """,
    "replaced pixels": "-latents = ...\n+latents = codec.encode(batch._replace(pixels=batch.pixels.flip(-2)))",
    "pixels changed in place": "-latents = ...\n+batch.pixels[0] //= 2\n+latents = codec.encode(batch)",
    "a pixel loss": " errors = ...\n+errors = errors * (batch.pixels / 255).flatten(1).mean(dim=1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_neither_uses_nor_spoils_the_entries_of_the_unedited_script(edit, run, tmp_path, name):
    edited, plain = edit(EDITS[name]), edit("")
    first, second = ({"cache_dir": tmp_path / cache, **FIXED} for cache in ("first", "second"))

    edited_cold, plain_after = run(edited, "a", **first), run(plain, "b", **first)
    plain_cold, edited_after = run(plain, "c", **second), run(edited, "d", **second)

    assert differ(edited_cold, plain_cold)
    assert_identical(plain_after, plain_cold)
    assert_identical(edited_after, edited_cold)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("encoders/text", "(model(tokens)[0],)", "(model(tokens)[0] * 2,)"),
        ("encoders/vae", "pixels.to(vae.dtype)", "-pixels.to(vae.dtype)"),
        ("data/decode", "_as_rgb(image, background)\n", "_as_rgb(image, background).rotate(9)\n"),
    ],
)
def test_an_edit_inside_a_copied_package(flags, train, tmp_path, module, old, new):
    steadytrain_command(["copy", "train_text_to_image_lora", str(tmp_path / "copy")])
    path = tmp_path / f"copy/steadytrain/diffusion/{module}.py"
    path.write_text(path.read_text().replace(old, new))
    before = train(name="before", **FIXED)

    run_command([sys.executable, tmp_path / "copy/train_text_to_image_lora.py", *flags(**FIXED)])

    assert differ(before, tmp_path / "out")
    assert_identical(before, train(name="after", **FIXED))


def module_with(source):
    exec(source, scope := {"__name__": "mine"})
    return scope["read"]


class Reader:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, model):
        return model[self.layer]


def closure_over(value):
    return lambda model: model[value.layer]


def pick(model, layer):
    return model[layer]


READERS = {
    "constant": lambda n: module_with(f"def read(model): return model[{n}]"),
    "default": lambda n: module_with(f"def read(model, layer={n}): return model[layer]"),
    "global": lambda n: module_with(f"LAYER = {n}\ndef read(model): return [row[LAYER] for row in model]"),
    "helper": lambda n: module_with(f"def helper(): return {n}\ndef read(model): return model[helper()]"),
    "decorated": lambda n: module_with(f"import torch\n@torch.no_grad()\ndef read(model): return model[{n}]"),
    "options": lambda n: closure_over(Reader(n)),
    "namespace": lambda n: closure_over(SimpleNamespace(layer=n)),
    "tensor": lambda n: closure_over(Reader(torch.full((2000,), n, dtype=torch.bfloat16))),
    "module": lambda n: closure_over(Reader(torch.nn.Sequential(torch.nn.PReLU(init=n)))),
    "object": Reader,
    "method": lambda n: Reader(n).__call__,
    "partial": lambda n: functools.partial(pick, layer=n),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_setting_counts_however_it_reaches_the_code(kind):
    first, again, other = (code_identity(READERS[kind](layer)) for layer in (1, 1, 2))
    assert first == again != other


def test_the_environment_counts_and_comments_do_not(monkeypatch):
    source = "import os\ndef read(model): return model[int(os.environ['CLIP_SKIP'])]"
    monkeypatch.setenv("CLIP_SKIP", "1")
    first = code_identity(module_with(source))
    monkeypatch.setenv("UNRELATED", "1")
    assert code_identity(module_with(f"# A comment.\n{source}")) == first
    monkeypatch.setenv("CLIP_SKIP", "2")
    assert code_identity(module_with(source)) != first
