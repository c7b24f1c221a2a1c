import pytest
import torch
from accelerate import Accelerator

from steadytrain.core.checkpoints.accelerate_hooks import checkpoint_by_role


def test_models_of_one_class_and_width_keep_their_own_weights_compiled_or_not(device, tmp_path):
    accelerator = Accelerator()
    first, second = accelerator.prepare(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    checkpoint_by_role(accelerator, {"text_encoder": first, "text_encoder_2": torch.compile(second, backend="eager")})
    expected = [first.weight.clone(), second.weight.clone()]

    accelerator.save_state(tmp_path)
    for model in (first, second):
        torch.nn.init.zeros_(model.weight)
    accelerator.load_state(tmp_path)

    torch.testing.assert_close([first.weight, second.weight], expected)
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == {"text_encoder", "text_encoder_2"}


def test_buffers_frozen_roles_and_unlisted_models_come_back_too(tmp_path):
    accelerator = Accelerator()
    average = torch.nn.Linear(3, 3).requires_grad_(False)
    normalizing, unlisted = accelerator.prepare(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    checkpoint_by_role(accelerator, {"net": normalizing, "average": average})
    normalizing(torch.randn(4, 3))
    tensors = [normalizing.running_mean, average.weight, unlisted.weight]
    expected = [tensor.clone() for tensor in tensors]

    accelerator.save_state(tmp_path)
    for tensor in tensors:
        torch.nn.init.zeros_(tensor)
    accelerator.load_state(tmp_path)

    torch.testing.assert_close(tensors, expected)


def register_hooks_like_upstreams(accelerator):
    def save(models, weights, folder):
        for model in models:
            torch.save(model.state_dict(), f"{folder}/theirs.pt")
            weights.pop()

    def load(models, folder):
        models.pop().load_state_dict(torch.load(f"{folder}/theirs.pt", weights_only=True))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


@pytest.mark.parametrize("has_hooks", [False, True])
def test_checkpoints_from_before_and_after_it_was_added_both_load(tmp_path, has_hooks):
    accelerator = Accelerator()
    model = accelerator.prepare(torch.nn.Linear(3, 3))
    if has_hooks:
        register_hooks_like_upstreams(accelerator)
    torch.nn.init.constant_(model.weight, 1)
    accelerator.save_state(tmp_path / "1")
    checkpoint_by_role(accelerator, {"unet": model})
    torch.nn.init.constant_(model.weight, 2)
    accelerator.save_state(tmp_path / "2")

    for value in (1, 2):
        accelerator.load_state(tmp_path / str(value))
        assert (model.weight == value).all()
    assert (tmp_path / "2/theirs.pt").exists() == has_hooks
