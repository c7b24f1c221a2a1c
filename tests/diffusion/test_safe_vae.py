import pytest
import torch

from steadytrain.diffusion.encoders.vae import encode_safely
from tests.support.image_models import make_overflow_in_fp16, tiny_vae


def limit_memory(vae, most_pixels, error=None):
    """Let the encoder fail as a full GPU would, and return the batch sizes that it was offered."""
    offered = []

    def allocate(module, inputs):
        offered.append(len(inputs[0]))
        if inputs[0][:, 0].numel() > most_pixels:
            raise error or torch.OutOfMemoryError("CUDA out of memory")

    vae.encoder.register_forward_pre_hook(allocate)
    return offered


def test_chunks_are_halved_until_they_fit():
    vae, pixels = tiny_vae(), torch.randn(8, 3, 16, 16)
    expected = vae.encode(pixels).latent_dist
    offered = limit_memory(vae, 2 * 16 * 16)

    torch.testing.assert_close(encode_safely(vae, pixels).parameters, expected.parameters)
    assert offered == [8, 4, 2, 2, 2, 2]


def test_an_image_that_does_not_fit_alone_is_tiled_and_then_the_error_stands():
    vae = tiny_vae()
    limit_memory(vae, 32 * 32)
    assert encode_safely(vae, torch.randn(2, 3, 64, 64)).mean.shape == (2, 4, 32, 32)
    assert not vae.use_tiling

    limit_memory(vae, 1)
    with pytest.raises(torch.OutOfMemoryError):
        encode_safely(vae, torch.randn(2, 3, 64, 64))


@pytest.mark.parametrize("shape", [(32, 32), (32, 22)])
def test_an_image_of_the_vaes_own_size_is_tiled_too(shape):
    vae, pixels = tiny_vae(), torch.randn(1, 3, *shape)
    assert vae.config.sample_size == 32
    limit_memory(vae, 12 * 12)

    assert encode_safely(vae, pixels).mean.shape == (1, 4, shape[0] // 2, shape[1] // 2)
    assert vae.tile_sample_min_size == 32


def test_an_fp16_vae_that_overflows_moves_to_float32(device, capsys):
    vae = make_overflow_in_fp16(tiny_vae()).to(device, torch.float16).requires_grad_(False)
    pixels = torch.randn(2, 3, 16, 16, device=device)
    assert not vae.encode(pixels.half()).latent_dist.mean.isfinite().all()

    with torch.autocast(device, torch.float16):
        first, second = encode_safely(vae, pixels), encode_safely(vae, pixels)

    assert vae.dtype == torch.float16
    torch.testing.assert_close((first.mean, second.mean), (vae.float().encode(pixels).latent_dist.mean,) * 2)
    assert capsys.readouterr().err.count("overflows") == 1


def test_the_true_gradient_passes_through_after_an_overflow():
    vae, pixels = make_overflow_in_fp16(tiny_vae()).half(), torch.randn(2, 3, 16, 16)
    pixels.requires_grad_()

    ours = torch.autograd.grad(encode_safely(vae, pixels).mean.sum(), pixels)

    torch.testing.assert_close(ours, torch.autograd.grad(vae.encode(pixels).latent_dist.mean.sum(), pixels))


def test_the_vae_is_not_blamed_for_a_nan_that_it_was_given(capsys):
    assert encode_safely(tiny_vae(), torch.full((1, 3, 16, 16), torch.nan), torch.float16).mean.isnan().all()
    assert "overflows" not in capsys.readouterr().err


def test_the_chunk_that_fitted_is_tried_first_for_images_of_that_size():
    vae = tiny_vae()
    offered = limit_memory(vae, 2 * 16 * 16)

    for side in (16, 16, 8):
        encode_safely(vae, torch.randn(4, 3, side, side))

    assert offered == [4, 2, 2, 2, 2, 4]


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_the_allocations_of_cudas_libraries_count_as_memory(message):
    vae = tiny_vae()
    offered = limit_memory(vae, 16 * 16, RuntimeError(message))

    encode_safely(vae, torch.randn(2, 3, 16, 16))

    assert offered == [2, 1, 1]


def test_a_vae_that_overflows_is_not_tried_in_fp16_at_every_step():
    vae, types = make_overflow_in_fp16(tiny_vae()).half().requires_grad_(False), []
    vae.encoder.register_forward_pre_hook(lambda _, inputs: types.append(inputs[0].dtype))

    for _ in range(3):
        encode_safely(vae, torch.randn(1, 3, 16, 16))

    assert types == [torch.float16, *[torch.float32] * 3]


def test_one_image_that_overflows_changes_no_later_one():
    vae, pixels = tiny_vae().half().requires_grad_(False), torch.randn(1, 3, 16, 16)
    before = encode_safely(vae, pixels).mean

    assert encode_safely(vae, pixels * 1e5).mean.isfinite().all()
    assert torch.equal(encode_safely(vae, pixels).mean, before)
