import torch
from accelerate import Accelerator

from steadytrain.core.role_hooks import checkpoint_by_role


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
