import pytest

from steadytrain.core.loop.run import Run
from steadytrain.core.options.parser import parse_options
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.data.splits import SpeechSplit
from steadytrain.parler.options.trainer import ParlerOptions
from steadytrain.parler.training.setup import read_assets
from tests.support.speech import GOLDEN, parler_arguments


@pytest.fixture
def prepare(tmp_path, tmp_path_factory, request):
    """Tests share the clips' codes, which spares loading the codec, unless they watch what is `encoded`."""
    shared = {} if "encoded" in request.fixturenames else {"temporary_save_to_disk": tmp_path_factory.getbasetemp()}

    def samples_of(data, split="train", **flags):
        usual = {"model_name_or_path": GOLDEN / "v1", "output_dir": tmp_path / "out", "cache_dir": tmp_path / "cache"}
        options = parse_options(ParlerOptions, parler_arguments(**usual | shared | flags, train_dataset_name=data))
        with Run(options) as run:
            source, assets = SpeechSplit(split, options, run), read_assets(options)
            return SpeechSamples(source.prepare(assets), assets, options)

    return samples_of
