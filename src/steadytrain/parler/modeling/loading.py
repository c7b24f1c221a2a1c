"""What `from_pretrained` reads: a whole model, an adapter over the base that it names, or a base and an adapter."""

from pathlib import Path

from torch import Tensor

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError
from steadytrain.core.files import is_hub_name
from steadytrain.core.lora.format import ADAPTER_FILE
from steadytrain.core.models.pretrained import locate_model
from steadytrain.parler.modeling.assets import VOICE_FILE, ParlerAssets, network_tensors
from steadytrain.parler.modeling.merging import base_digest, with_adapter_merged
from steadytrain.parler.modeling.tensors import PretrainedFiles, holds_model_weights


def holds_only_an_adapter(name: str) -> bool:
    """Only a local folder can tell: the cache may hold any part of a repository."""
    place = locate_model(name, "The model")
    return isinstance(place, Path) and (place / ADAPTER_FILE).exists() and not holds_model_weights(str(place))


def base_reference(files: PretrainedFiles) -> dict[str, str | None]:
    """Name a base so that it is found from any working folder."""
    place = locate_model(files.name, "The model")
    return {"name": str(place.absolute() if isinstance(place, Path) else place), "revision": files.revision}


def read_parler(
    files: PretrainedFiles, adapter: Path | None, description_tokenizer: str | None, prompt_tokenizer: str | None
) -> tuple[ParlerAssets, dict[str, Tensor]]:
    tokenizers = description_tokenizer, prompt_tokenizer
    if adapter is None and not holds_only_an_adapter(files.name):
        return ParlerAssets.read(files, *tokenizers), files.tensors()

    path = adapter or files.folder()
    beside = files.sibling(str((path.parent if path.name == ADAPTER_FILE else path).absolute()))
    recorded = beside.read_json(VOICE_FILE, required=False).get("base", {}) if Path(beside.name).is_dir() else {}
    remedy = "Name the base as the model, and this folder with --adapter, or with `adapter=` in from_pretrained."
    if adapter is None:
        if not (name := recorded.get("name")) or not (is_hub_name(name) or holds_model_weights(name)):
            raise InputError(
                f"{path} holds only an adapter, and its base{f', {name},' if name else ''} is lost. {remedy}"
            )
        files = PretrainedFiles(name, recorded["revision"], files.cache_dir, files.token)

    base = files.tensors()
    tensors = with_adapter_merged(base, path)
    is_its_base = recorded.get("digest") == base_digest(network_tensors(base))
    if adapter is None and not is_its_base:
        raise InputError(f"{path} holds only an adapter, and its base, {files.name}, has changed since. {remedy}")
    if recorded and not is_its_base:
        warn(f"{path} was trained on other weights than those of {files.name}, which may hold the adapter already.")
    # The run may have had other tokenizers and special tokens than its base.
    assets = ParlerAssets.read(beside if is_its_base else files, *tokenizers, tensors=base)
    if recorded:
        assets.voice = {key: value for key, value in beside.read_json(VOICE_FILE).items() if key != "base"}
    return assets, tensors
