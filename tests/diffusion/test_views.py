import random

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from steadytrain.diffusion.data.buckets import bucket_sizes
from steadytrain.diffusion.data.crops import choose_view, covering_size, crop_offsets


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


def test_crops_come_from_a_few_places_that_show_the_whole_image():
    rng = random.Random(0)
    views = [choose_view((1024, 1536), (512, 512), rng, False, places=8) for _ in range(200)]

    assert {(view.left, view.top) for view in views} == {(0, top) for top in (0, 37, 73, 110, 146, 183, 219, 256)}
    assert crop_offsets((160, 16), (16, 16), 8)[0] == list(range(0, 160, 16))
    assert crop_offsets((19, 16), (16, 16), 8) == [range(4), range(1)]


@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), st.integers())
def test_any_place_is_drawn_as_older_runs_drew_it(original, seed):
    view, rng = choose_view(original, (16, 16), random.Random(seed), False, places=0), random.Random(seed)

    assert [view.left, view.top] == [rng.randint(0, side - 16) for side in view.cover]


def test_buckets_for_sdxl_include_the_sizes_that_it_was_trained_at():
    sizes = bucket_sizes(1024, 8, 2048)

    assert {(1024, 1024), (1152, 896), (832, 1216), (1344, 768), (2048, 512)} <= set(sizes)
    assert all(0.85 < width * height / 1024**2 <= 1 and width % 64 == height % 64 == 0 for width, height in sizes)
    assert max(max(size) for size in bucket_sizes(1024, 16, 1536)) == 1536
