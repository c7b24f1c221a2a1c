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
