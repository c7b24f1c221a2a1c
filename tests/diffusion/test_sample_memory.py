"""Sample images need no more memory than the steps around them."""

import pytest
import torch

from steadytrain.diffusion.families.flux import Flux1
from steadytrain.diffusion.families.known import known_families


def test_the_vae_that_decoded_samples_is_gone_in_the_next_step(train, monkeypatch):
    loaded, predict = [], Flux1.predict

    def watched(model, *args):
        loaded.append(list(model.runtime.loaded))
        return predict(model, *args)

    monkeypatch.setattr(Flux1, "predict", watched)
    samples = {"validation_prompt": "a", "validation_negative_prompt": "b", "validation_guidance_scale": 2}
    samples |= {"validation_steps": 1, "num_validation_images": 2, "validation_inference_steps": 1}
    output = train("flux", center_crop=True, **samples)

    assert (output / "samples" / "step-000001.png").exists()
    assert loaded == [[], []]


@pytest.mark.parametrize("family", ["flux", "flux2_klein", "qwen_image"])
def test_an_image_that_does_not_fit_is_decoded_in_tiles(models, family, capsys):
    model = known_families()[family].from_pretrained(models[family])
    latents = torch.randn(1, 4, 16, 24, device=model.runtime.device)
    (whole,) = model.vae.decode(latents)

    def small_card(_, inputs):
        if inputs[0].shape[-1] > 12:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    vae = model.runtime.loaded["vae"]
    getattr(vae, "video", vae).decoder.register_forward_pre_hook(small_card)
    (tiled,) = model.vae.decode(latents)

    assert tiled.size == whole.size
    assert "decodes in tiles" in "".join(capsys.readouterr())
    assert not vae.use_tiling
