import random

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from steadytrain.diffusion.data.buckets import bucket_sizes
from steadytrain.diffusion.data.crops import choose_view, covering_size


@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.sampled_from(bucket_sizes(32, 2, 64)),
    st.booleans(),
    st.integers(),
)
def test_any_image_fills_any_target(original, target, flipped, seed):
    view = choose_view(original, target, random.Random(seed), flipped)
    width, height = covering_size(original, target)

    seen = view.render(Image.new("RGB", original, "red"), "lanczos")

    assert 0 <= view.left <= width - target[0]
    assert 0 <= view.top <= height - target[1]
    assert seen.getcolors() == [(target[0] * target[1], (255, 0, 0))]


def test_buckets_for_sdxl_include_the_sizes_that_it_was_trained_at():
    sizes = bucket_sizes(1024, 8, 2048)

    assert {(1024, 1024), (1152, 896), (832, 1216), (1344, 768), (2048, 512)} <= set(sizes)
    assert all(0.85 < width * height / 1024**2 <= 1 and width % 64 == height % 64 == 0 for width, height in sizes)
    assert max(max(size) for size in bucket_sizes(1024, 16, 1536)) == 1536
